"""What generate, chat, inspect and devices print, and how a command ends."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.released.models import CACHE, CHAT, CONTENT, CONTEXT, LAYERS, LOAD_FLAGS, REASONING, SAMPLED
from tests.released.options import COMMANDS, RESULT_FIELDS, ROUND_FIELDS

SIZE_KEYS = {"tensors", "parameters", "bytes", "types"}
MODEL_KEYS = {"name", "architecture", "layers", "config", "parts", "end_ids", "chat_template", "sampling", "draft"}
DRAFT_KEYS = {"source", "sparse", "head_rows", "head_type", "head_bytes"}
CONFIG_KEYS = {
    *("architecture", "vocab", "width", "context_length", "eps", "recurrent", "sparse", "ffn_width"),
    *("attention", "delta", "moe", "hyper", "indexer", "ngram", "embedding_scale", "residual_scale", "logit_scale"),
}
PLAN_KEYS = {
    *("stages", "draft_device", "arithmetic", "max_context", "chunk"),
    *("ngram_table", "expert_slots", "uses", "budgets"),
}
USE_KEYS = {"place", "role", "what", "bytes"}
DEVICE_KEYS = {"name", "platform", "index", "kind", "compute_capability", "free_bytes", "total_bytes", "kernels"}


def test_generate_prints_the_reply_alone(command, scripted_model):
    words = ["--prompt", "Hi", "--system", "Be brief.", "--nothinking", "--stop", "never", "--stop", "<tool_call>"]
    outcome = command("generate", "--model", scripted_model, *LOAD_FLAGS, *words)
    assert (outcome.status, outcome.out) == (0, CONTENT + "\n")
    assert "tok/s" in outcome.err


def test_generate_as_json(command, model, engine, tmp_path):
    (tmp_path / "prompt.txt").write_text("Hi", "utf-16")
    options = SAMPLED | {"max_new_tokens": 6, "logprobs": 2}
    words = [f"--{name}={value}" for name, value in options.items()]
    words += ["--prompt-file=prompt.txt", "--json", "--record", "--profile=trace", "--save-expert-profile=experts.json"]
    outcome = command("generate", "--model", model, *LOAD_FLAGS, *words, "--quiet")
    assert outcome.status == 0
    reply = json.loads(outcome.out)
    assert reply.keys() >= RESULT_FIELDS.keys()
    assert reply["record"][0].keys() >= ROUND_FIELDS
    assert reply["tokens"] == engine.chat(CHAT, **options).tokens
    assert [len(row) for row in reply["top_logprobs"]] == [2] * 6
    assert list(tmp_path.glob("trace/**/perfetto_trace.json.gz"))
    assert json.loads((tmp_path / "experts.json").read_text())["order"]


@pytest.mark.parametrize("words", [["--prompt-ids", "[1, 2 3,4]"], ["--raw", "--prompt", "\x01\x02\x03\x04"]])
def test_generate_without_the_template(command, model, greedy, words):
    outcome = command("generate", "--model", model, *LOAD_FLAGS, *words, "--max-new", 3, "--json")
    assert json.loads(outcome.out)["tokens"] == greedy.tokens[:3]


def test_chat(command, scripted_model):
    typed = "Hi\n/retry\n/reset\nHello\n/exit\nUnheard\n"
    outcome = command("chat", "--model", scripted_model, *LOAD_FLAGS, "--stop", "<tool_call>", typed=typed)
    assert (outcome.status, outcome.out.splitlines()) == (0, [CONTENT] * 3)
    assert outcome.err.count(REASONING) == 3


def test_inspect(command, model):
    assert "qwen35moe" in command("inspect", "--model", model).out
    assert "cpu:0" in command("inspect", "--model", model, "--plan", "--main-device", "cpu:0").out

    report = json.loads(command("inspect", "--model", model, "--json").out)
    assert report.keys() >= MODEL_KEYS | SIZE_KEYS
    assert report["config"].keys() >= CONFIG_KEYS
    assert report["draft"].keys() >= DRAFT_KEYS | SIZE_KEYS
    assert report["parts"].keys() >= {"embedding", "output head", "routed experts", "dense"}
    assert report["parts"]["dense"].keys() >= SIZE_KEYS
    assert (report["architecture"], report["layers"]) == ("qwen35moe", LAYERS)


def test_inspect_plans_for_a_loading_flag(command, model):
    plan = json.loads(command("inspect", "--model", model, "--json", *LOAD_FLAGS, "--main-device=cpu:1").out)["plan"]
    assert plan.keys() >= PLAN_KEYS
    assert plan["uses"][0].keys() >= USE_KEYS
    assert plan["stages"][0].items() >= {"device": "cpu:1", "layers": [0, LAYERS - 1], "cache_slots": CACHE}.items()
    assert (plan["max_context"], plan["draft_device"], plan["expert_slots"]) == (CONTEXT, "cpu:1", CACHE)


def test_devices(command):
    assert "cpu:2" in command("devices").out
    report = json.loads(command("devices", "--json").out)
    assert all(device.keys() >= DEVICE_KEYS for device in report["devices"])
    assert [len(row) for row in report["peer_access"]] == [len(report["devices"])] * len(report["devices"])


def test_the_program_its_help_and_its_version(command):
    [script] = importlib.metadata.entry_points(group="console_scripts", name="strata-jax")
    assert callable(script.load())
    assert all(name in command("--help").out for name in COMMANDS)
    assert importlib.metadata.version("strata-jax") in command("--version").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--prompt=Hi", "--no-such-flag"], "--no-such-flag"),
        (["--prompt=Hi", "--port=0"], "--port"),
        (["--prompt=Hi", "--temperature=warm"], "--temperature"),
        (["--prompt-file=absent.txt"], "absent.txt"),
        (["--prompt-ids=1,2,3", "--max-context=2"], "context"),
    ],
)
def test_a_mistake_exits_with_2(command, model, words, cause):
    outcome = command("generate", "--model", model, *words)
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err


def test_ctrl_c_exits_with_130(model, tmp_path):
    os.mkfifo(prompt := tmp_path / "prompt")
    # A background job starts with SIGINT ignored.
    start = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    start += "; runpy.run_module('strata_jax', run_name='__main__')"
    words = [sys.executable, "-c", start, "generate", "--model", model, "--prompt-file", prompt]
    with subprocess.Popen(words) as process, prompt.open("w"):  # opens once the command is reading
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def test_a_closed_output_exits_with_141(model):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        done = subprocess.run([sys.executable, "-m", "strata_jax", "inspect", "--model", model], stdout=closed)
    assert done.returncode == 141
