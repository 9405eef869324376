"""Slots, reuse, failures and clients that leave, as a client sees them."""

import concurrent.futures
import signal

import openai
import pytest

from experiments import soak
from experiments.soak import CHAT, TEXT, running_server
from strata_jax.server import exchange
from tests.engine.support import runner_of, scheduler_of
from tests.server.models import CACHE, CHUNK, CONTENT, CONTEXT, SHAPE, SHAPE_FLAGS, random_model
from tests.server.support import HELLO, USES_COMPLETIONS, client_for, eventually, gated, serving

pytestmark = USES_COMPLETIONS

ENDLESS = {"ignore_eos": True}


def rated(reply):
    return [(each.token, each.logprob) for each in reply.choices[0].logprobs.content]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_each_of_many_requests_gets_what_it_gets_alone(site):
    def ask(number):
        messages = [{"role": "user", "content": f"{number % 6} is the code word. " * (1 + number % 3)}]
        return rated(site.chat(messages, logprobs=True, temperature=number % 2, seed=4, extra=ENDLESS))

    alone, scheduler = [ask(number) for number in range(6)], scheduler_of(site.engine)
    with concurrent.futures.ThreadPoolExecutor(8) as pool, gated(site.engine) as gate:
        together = pool.map(ask, range(8))
        eventually(lambda: len(scheduler.waiting) == 8)
        gate.allow(2)
        metrics = site.metrics()
    assert (metrics["strata_busy_slots"], metrics["strata_queue_length"]) == (SHAPE["batch"], 8 - SHAPE["batch"])
    assert list(together) == alone + alone[:2]
    assert len(set(map(tuple, alone))) == 6


def test_turns_and_regenerated_replies_read_only_what_is_new(site):
    history = [{"role": "user", "content": "Tell me about 1, 2, 3, 4, 5, 6, 7, 8 and 9. " * 3}]
    first = site.chat(history, logprobs=True)
    length = first.usage.prompt_tokens
    again = site.chat(history, logprobs=True)
    assert (cached(first), rated(again)) == (0, rated(first))
    assert length - 8 <= cached(again) < length
    answered = {
        "role": "assistant",
        "content": "Digits.",
        "reasoning_content": first.choices[0].message.reasoning_content,
    }
    site.chat([{"role": "user", "content": "A title, please."}])
    assert length - 8 <= cached(site.chat([*history, answered, *HELLO])) < length  # the template drops old reasoning
    assert cached(site.chat([{"role": "user", "content": "Now " + history[0]["content"]}])) == 0


def test_a_cache_sized_automatically_takes_the_longest_prompt(site):
    assert site.engine.plan.expert_slots > CACHE and site.engine.plan.stages[0].lent_bytes
    before = site.metrics()
    reply = site.complete(list(range(CONTEXT - 8)), extra=ENDLESS)
    change = {name: value - before.get(name, 0) for name, value in site.metrics().items()}
    assert reply.usage.total_tokens == CONTEXT
    assert (change["strata_prompt_tokens_total"], change["strata_generated_tokens_total"]) == (CONTEXT - 8, 8)
    for name in ("expert_cache_hits", "expert_cache_misses", "drafts_offered", "decode_seconds"):
        assert change[f"strata_{name}_total"] > 0
    assert change["strata_requests_total 200"] == 1


@pytest.mark.parametrize(("problem", "status"), [("RESOURCE_EXHAUSTED: 9 GiB", 503), ("a bug", 500)])
def test_a_failure_ends_one_request_and_the_server_lives(site, monkeypatch, problem, status):
    runner, alone = runner_of(site.engine), rated(site.chat(logprobs=True))
    prefill = runner.prefill

    def read_short_prompts(span, rows):
        if len(span.tokens) > 100:
            raise RuntimeError(problem)
        return prefill(span, rows)

    monkeypatch.setattr(runner, "prefill", read_short_prompts)
    with concurrent.futures.ThreadPoolExecutor() as pool, gated(site.engine):
        neighbour, large = pool.submit(site.chat, logprobs=True), pool.submit(site.complete, [9] * 200)
        streamed = site.complete([9] * 200, stream=True)
        eventually(lambda: len(scheduler_of(site.engine).waiting) == 3)
    assert large.exception().status_code == status
    with pytest.raises(openai.APIError, match="out of memory" if status == 503 else "RuntimeError"):
        list(streamed)
    assert rated(neighbour.result()) == alone
    assert site.metrics()["strata_replies_total error"] >= 2
    assert site.fetch("/health") == (200, {"status": "ok"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stage", "length"), [("reading", 10 * CHUNK), ("writing", 12), ("scoring", 10 * CHUNK)])
def test_a_client_that_leaves_frees_its_slot_at_the_next_step(site, stage, length, stream):
    prompt, scheduler = [300 + 2 * len(stage) + stream, *range(length)], scheduler_of(site.engine)
    asked = {"logprobs": 0, "max_tokens": 30, "echo": stage == "scoring", "temperature": 0}
    with gated(site.engine) as gate:
        with site.sent(TEXT, {"prompt": prompt, "stream": stream} | asked | ENDLESS):
            eventually(lambda: scheduler.waiting)
            gate.allow(3)
            [request] = scheduler.active
            assert (request.prefill is None) == (stage == "writing")
        eventually(lambda: request.cancelled)
        position = request.num_computed
        gate.allow(1)
        assert (scheduler.requests, request.num_computed) == ([], position)
    retry = site.complete(prompt, **asked, extra=ENDLESS)
    expected = site.engine.generate(prompt, max_new_tokens=30, ignore_eos=True)
    assert retry.choices[0].logprobs.token_logprobs[-30:] == expected.logprobs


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


def test_a_waiting_stream_is_kept_alive(site, monkeypatch):
    monkeypatch.setattr(exchange, "_HEARTBEAT_SECONDS", 0.01)
    with gated(site.engine), site.sent(CHAT, {"messages": HELLO, "stream": True}) as connection:
        response = connection.getresponse()
        assert [response.readline() for _ in range(3)][-1].startswith(b":")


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
    profile = tmp_path / "experts.json"
    flags = [f"--model={random_model(tiny_model)}", "--shutdown-seconds=0", f"--save-expert-profile={profile}"]
    with running_server([*flags, *SHAPE_FLAGS]) as server, client_for(server.port) as client:
        assert soak.soak(server, requests=10, clients=6, warm_up=10, allowed_growth=float("inf")) == []
        asked = {"prompt": "a", "max_tokens": 400, "n": 60, "temperature": 0, "extra_body": ENDLESS}
        stream = client.completions.create(model="any", stream=True, **asked)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
    assert profile.exists()
    assert "Traceback" not in "".join(server.log)
