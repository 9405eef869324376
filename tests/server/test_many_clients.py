"""Slots, reuse, failures and clients that leave, as a client sees them."""

import concurrent.futures
import contextlib
import json
import signal

import openai
import pytest

from experiments import soak
from experiments.soak import CHAT, MESSAGES, RESPONSES, TEXT, running_server
from strata_jax import StrataError, Token
from strata_jax.server import exchange
from tests.server.models import CHUNK, CONTENT, CONTEXT, SHAPE, SHAPE_FLAGS, random_model
from tests.server.support import HELLO, USES_COMPLETIONS, Gate, client_for, eventually, gated, serving

pytestmark = USES_COMPLETIONS

ENDLESS = {"ignore_eos": True}


def short_chat(site, messages=HELLO, **given):
    return site.chat(messages, logprobs=True, max_tokens=8, **given)


def rated(reply):
    return [(each.token, each.logprob) for each in reply.choices[0].logprobs.content]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_each_of_many_requests_gets_what_it_gets_alone(site):
    def ask(number):
        messages = [{"role": "user", "content": f"{number % 6} is the code word. " * (1 + number % 3)}]
        return rated(short_chat(site, messages, temperature=number % 2, seed=4, extra=ENDLESS))

    alone = [ask(number) for number in range(6)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool, gated(site.engine):
        together = pool.map(ask, range(8))
        eventually(lambda: site.metrics()["strata_queue_length"] == 8)
    assert list(together) == alone + alone[:2]
    assert len(set(map(tuple, alone))) == 6


def test_turns_and_regenerated_replies_read_only_what_is_new(site):
    history = [{"role": "user", "content": "Tell me about 1, 2, 3, 4, 5, 6, 7, 8 and 9. " * 3}]
    first = short_chat(site, history)
    length = first.usage.prompt_tokens
    again = short_chat(site, history)
    assert (cached(first), rated(again)) == (0, rated(first))
    assert length - 8 <= cached(again) < length
    answered = {
        "role": "assistant",
        "content": "Digits.",
        "reasoning_content": first.choices[0].message.reasoning_content,
    }
    short_chat(site, [{"role": "user", "content": "A title, please."}])
    next_turn = short_chat(site, [*history, answered, *HELLO])
    assert length - 8 <= cached(next_turn) < length  # the template drops old reasoning
    assert cached(short_chat(site, [{"role": "user", "content": "Now " + history[0]["content"]}])) == 0


def test_the_longest_prompt_in_the_metrics(site):
    before = site.metrics()
    reply = site.complete(list(range(CONTEXT - 8)), extra=ENDLESS)
    change = {name: value - before.get(name, 0) for name, value in site.metrics().items()}
    assert reply.usage.total_tokens == CONTEXT
    assert (change["strata_prompt_tokens_total"], change["strata_generated_tokens_total"]) == (CONTEXT - 8, 8)
    for name in ("expert_cache_hits", "expert_cache_misses", "drafts_offered", "decode_seconds"):
        assert change[f"strata_{name}_total"] > 0
    assert change["strata_requests_total 200"] == 1


@pytest.mark.parametrize(("problem", "status"), [(StrataError("out of memory"), 503), (RuntimeError("a bug"), 500)])
def test_a_failure_ends_one_request_and_the_server_lives(site, monkeypatch, problem, status):
    submit, alone = site.engine.submit, rated(short_chat(site))

    def fail_long_prompts(prompt, on_event, **options):
        def listen(event):
            if len(site.engine.encode(prompt)) > 100 and isinstance(event, Token):
                raise problem
            on_event(event)

        return submit(prompt, on_event=listen, **options)

    monkeypatch.setattr(site.engine, "submit", fail_long_prompts)
    with concurrent.futures.ThreadPoolExecutor() as pool, gated(site.engine):
        neighbour, large = pool.submit(short_chat, site), pool.submit(site.complete, [9] * 200)
        streamed = site.complete([9] * 200, stream=True)
        eventually(lambda: site.engine.stats().waiting == 3)
    assert large.exception().status_code == status
    with pytest.raises(openai.APIError, match="out of memory" if status == 503 else "RuntimeError"):
        list(streamed)
    assert rated(neighbour.result()) == alone
    assert site.metrics()["strata_replies_total error"] >= 2
    assert site.fetch("/health") == (200, {"status": "ok"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stage", "length"), [("reading", 4 * CHUNK), ("writing", 12), ("scoring", 4 * CHUNK)])
def test_a_client_that_leaves_frees_its_slot(site, monkeypatch, stage, length, stream):
    prompt, gate, handles = [300 + 2 * len(stage) + stream, *range(length)], Gate(), []
    asked = {"logprobs": 0, "max_tokens": 100, "echo": stage == "scoring", "temperature": 0}
    method = "submit_score" if stage == "scoring" else "submit"
    submit, left = getattr(site.engine, method), site.metrics().get("strata_requests_total 499", 0)

    def hold_at_the_stage(ids, **options):
        if stage == "scoring":
            site.engine.submit([1], max_new_tokens=0, on_event=gate)
        else:
            options["on_progress" if stage == "reading" else "on_event"] = gate
        handles.append(submit(ids, **options))
        return handles[-1]

    with monkeypatch.context() as patch, contextlib.ExitStack() as cleanup:
        cleanup.callback(gate.opened.set)
        patch.setattr(site.engine, method, hold_at_the_stage)
        with site.sent(TEXT, {"prompt": prompt, "stream": stream} | asked | ENDLESS):
            eventually(lambda: handles and gate.reached.is_set())
            assert site.metrics()["strata_busy_slots"] == (stage != "scoring")
        eventually(lambda: site.metrics().get("strata_requests_total 499") == left + 1)
    *tokens, end = handles[0]
    assert (end.reason, bool(tokens)) == ("cancelled", stage == "writing")
    asked["max_tokens"] = 8
    retry = site.complete(prompt, **asked, extra=ENDLESS)
    expected = site.engine.generate(prompt, max_new_tokens=8, ignore_eos=True)
    assert retry.choices[0].logprobs.token_logprobs[-8:] == expected.logprobs


def test_a_full_queue_is_refused_at_once(scripted_engine):
    with serving(scripted_engine, max_queue=1) as site:
        with gated(scripted_engine):
            held = site.chat(n=SHAPE["batch"], stream=True)
            with pytest.raises(openai.RateLimitError):
                site.chat(n=2)
            last = site.chat(stream=True)
            with pytest.raises(openai.RateLimitError) as refusal:
                site.chat()
        assert refusal.value.response.headers["retry-after"] == "1"
        assert [list(each)[-1].choices[0].finish_reason for each in (held, last)] == ["stop", "stop"]
        assert site.chat().choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("path", "body", "idle"),
    [
        (CHAT, {"messages": HELLO}, {"object": "chat.completion.chunk"}),
        (TEXT, {"prompt": "a"}, {"object": "text_completion"}),
        (MESSAGES, {"messages": HELLO}, {"type": "ping"}),
        (RESPONSES, {"input": "a"}, {"type": "response.in_progress", "sequence_number": 3}),
    ],
)
def test_a_waiting_stream_is_kept_alive_by_events(site, monkeypatch, path, body, idle):
    monkeypatch.setattr(exchange, "_HEARTBEAT_SECONDS", 0.01)
    with gated(site.engine), site.sent(path, body | {"stream": True}) as connection:
        events = (json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data:"))
        assert [next(events) for _ in range(4)][-1].items() >= idle.items()


def test_shutdown_lets_a_running_request_finish(scripted_engine):
    with serving(scripted_engine, shutdown_seconds=120) as site:
        with gated(scripted_engine):
            stream = site.chat(stream=True)
            site.server.should_exit = True
            eventually(lambda: not site.server.servers[0].is_serving())
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream).startswith(CONTENT)


@pytest.mark.slow
def test_the_command_under_a_short_soak_and_then_sigterm(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(soak, "_DISTINCT_REQUESTS", 4)
    monkeypatch.setattr(soak, "IDLE_SECONDS", 0)  # it waits only to measure the memory
    monkeypatch.setattr(soak, "_STALL_SECONDS", 0.5)
    profile = tmp_path / "experts.json"
    flags = [f"--model={random_model(tiny_model)}", "--shutdown-seconds=0", f"--save-expert-profile={profile}"]
    with running_server([*flags, *SHAPE_FLAGS]) as server, client_for(server.port) as client:
        assert soak.soak(server, requests=10, clients=6, warm_up=10, allowed_growth=float("inf"), uploads=0) == []
        asked = {"prompt": "a", "max_tokens": 400, "n": 60, "temperature": 0, "extra_body": ENDLESS}
        stream = client.completions.create(model="any", stream=True, **asked)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
    assert profile.exists()
    assert "Traceback" not in "".join(server.log)


def test_a_drafters_stop_iteration_is_an_error_and_not_the_end_of_a_stream(site):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(site.engine.stream([5, 6, 7], drafter=lambda _: next(iter([])), max_new_tokens=8, ignore_eos=True))
