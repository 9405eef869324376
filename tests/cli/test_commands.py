import json
import re

import pytest

from strata_jax import Engine
from strata_jax.cli import chat
from tests.server.models import CACHE, CALLS, CONTENT, REASONING, SHAPE, SHAPE_FLAGS

PROMISED = {"tokens", "text", "finish_reason", "rounds", "host_waits", "drafts_offered", "drafts_accepted"}
PROMISED |= {"expert_slots", "expert_hits", "expert_misses"}
SCRIPT = CONTENT + CALLS


@pytest.fixture(scope="module")
def engine(model):
    with Engine.load(model, **SHAPE) as engine:
        yield engine


@pytest.fixture
def generate(run, model):
    def generate(*words):
        status, out, _ = run("generate", "--model", model, *SHAPE_FLAGS, "--max-new", 12, "--json", *words)
        assert status == 0
        return json.loads(out)

    return generate


def test_text_goes_through_the_chat_template(generate, engine):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    sampling = {"max_new_tokens": 12, "temperature": 1, "seed": 3}
    expected = engine.chat(messages, template_variables={"enable_thinking": False}, **sampling)
    reply = generate("--prompt", "hello", "--system", "Be brief.", "--nothinking", "--temperature=1", "--seed=3")
    assert reply.keys() >= PROMISED
    assert (reply["tokens"], reply["logprobs"], reply["text"]) == (expected.tokens, expected.logprobs, expected.text)


def test_raw_text_ids_and_their_files_are_one_prompt(generate, engine, tmp_path):
    text = "once\nupon"
    ids, expected = engine.encode(text), engine.generate(text, max_new_tokens=12)
    (tmp_path / "text").write_text(text, encoding="utf-16", newline="\r\n")
    (tmp_path / "ids").write_text(json.dumps(ids, indent=1), encoding="utf-8-sig")
    for words in (
        ["--raw", "--prompt-file", tmp_path / "text"],
        ["--prompt-ids", ids],
        ["--prompt-ids-file", tmp_path / "ids"],
    ):
        assert generate(*words)["logprobs"] == expected.logprobs


def test_a_schema_a_trace_and_an_expert_profile(generate, tmp_path):
    saved = ["--profile", tmp_path / "trace", "--save-expert-profile", tmp_path / "experts.json"]
    reply = generate("--prompt-ids", "1,2", "--json-schema", '{"type": "boolean"}', *saved)
    assert reply["text"] in ("true", "false")
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))
    assert json.loads((tmp_path / "experts.json").read_text())["order"]


def test_text_alone_goes_to_standard_output(run, scripted_flags):
    status, out, err = run("generate", *scripted_flags, "--prompt", "hello", "--nothinking")
    assert (status, out) == (0, SCRIPT + "\n")
    assert f"pool: {CACHE} expert slots" in err
    assert re.search(r"tok/s; \d+ of \d+ drafts accepted", err.splitlines()[-1])


def counts(err):
    return [tuple(map(int, each)) for each in re.findall(r"\[(\d+) prompt tokens \((\d+) reused\)", err)]


def test_chat_reuses_its_history(run, scripted_flags):
    question = "What of 1, 2, 3, 4 and 5?\r\n"
    typed = f"/retry\n{question}\nAnd 6?\n/retry\n/reset\n{question}/exit\nunread\n"
    status, out, err = run("chat", *scripted_flags, "--quiet", typed=typed)
    assert (status, out, err.count(REASONING)) == (0, f"{SCRIPT}\n" * 4, 4)
    first, second, retried, afresh = counts(err)
    assert (first[1], afresh[0], retried[0]) == (0, first[0], second[0])
    assert first[0] - 8 <= second[1] < second[0] - 8 <= retried[1]


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(run, scripted_flags, monkeypatch):
    show = chat._show

    def interrupt_once(*_):
        monkeypatch.setattr(chat, "_show", show)
        raise KeyboardInterrupt

    monkeypatch.setattr(chat, "_show", interrupt_once)
    status, out, err = run("chat", *scripted_flags, typed="one\ntwo\n")
    assert (status, out.strip()) == (0, SCRIPT)
    assert "[stopped]" in err


def test_ctrl_c_at_the_prompt_saves_the_expert_profile_through_a_link(run, scripted_flags, monkeypatch, tmp_path):
    def lines():
        yield "one"
        raise KeyboardInterrupt

    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    monkeypatch.setattr(chat, "_lines", lines)
    assert run("chat", *scripted_flags, "--save-expert-profile", tmp_path / "link.json").status == 130
    assert (tmp_path / "link.json").is_symlink()
    assert json.loads((tmp_path / "real.json").read_text())["order"]


def test_inspect_plans_for_cards_that_are_not_here(run, tiny_model):
    model = tiny_model("tiny-qwen35moe")
    words = ["--assume-gpus", "12GiB,24GiB", "--ram-limit", "1000GiB", "--layer-split", "auto"]
    plan = json.loads(run("inspect", "--model", model, "--json", *words).out)["plan"]
    assert (plan["budgets"], plan["arithmetic"]) == ({"gpu:0": 12 << 30, "gpu:1": 24 << 30}, "Pallas kernels")
    assert [stage["layers"] for stage in plan["stages"]] == [[0, 0], [1, 3]]
    assert "a size such as" in run("inspect", "--model", model, "--assume-gpus", "rtx").err


def test_inspect(run, model):
    described = json.loads(run("inspect", "--model", model, "--json").out)
    assert (described["architecture"], described["layers"], "plan" in described) == ("qwen35moe", 4, False)
    placement = ["--main-device", "cpu:0", "--layer-split", 1, "--expert-cache", 16]
    assert json.loads(run("inspect", "--model", model, "--json", *placement).out)["plan"]["stages"] == [
        {"device": run_on, "layers": layers, "cache_slots": 16}
        for run_on, layers in (("cpu:0", [0, 0]), ("cpu:1", [1, 3]))
    ]
    assert "workspace" in run("inspect", "--model", model, "--plan").out


def test_devices(run):
    found = json.loads(run("devices", "--json").out)
    names = [each["name"] for each in found["devices"]]
    assert names[-3:] == ["cpu:0", "cpu:1", "cpu:2"]
    assert [row[-3:] for row in found["peer_access"][-3:]] == [[True] * 3] * 3
    assert all(0 < each["free_bytes"] <= each["total_bytes"] for each in found["devices"])
    assert all(run("devices").out.count(name) == 3 for name in names)
