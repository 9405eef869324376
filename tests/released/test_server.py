"""Routes, sampling parameters and refusals, on a server with random weights and no key."""

import json

import pytest

from tests.released.models import (
    CHAT,
    CONTEXT,
    FILTERS_THAT_LEAVE_ONE,
    PENALTIES_THAT_FORBID_REPEATS,
    PROMPT,
    SAMPLED,
    SLOTS,
)
from tests.released.serving import data_of, eventually, serving

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
QUEUE = 500
GREEDY = {"model": "any", "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
FILLS_THE_QUEUE = GREEDY | {"max_tokens": CONTEXT, "n": SLOTS + QUEUE, "stream": True}
WITHOUT_EFFECT = {
    "user": "someone",
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "auto",
    "prediction": {"type": "content", "content": "a"},
    "safety_identifier": "a",
    "prompt_cache_key": "a",
    "prompt_cache_options": {},
    "prompt_cache_retention": "24h",
    "logit_bias": {},
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
    "top_p": None,
}
METRICS = {
    "strata_queue_length",
    "strata_busy_slots",
    "strata_slots",
    "strata_tokens_per_second",
    "strata_draft_acceptance",
    "strata_requests_total{status=200}",
    "strata_replies_total{finish_reason=length}",
    "strata_prompt_tokens_total",
    "strata_reused_tokens_total",
    "strata_prompt_seconds_total",
    "strata_generated_tokens_total",
    "strata_decode_seconds_total",
    "strata_rounds_total",
    "strata_drafts_offered_total",
    "strata_drafts_accepted_total",
    "strata_expert_cache_hits_total",
    "strata_expert_cache_misses_total",
    "strata_expert_cache_moved_bytes_total",
}


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = [f"--max-queue={QUEUE}", "--max-body=100kB", "--noreuse", "--shutdown-seconds=0"]
    with serving(model, log, *flags) as server:
        yield server
        check_shutdown(server)  # here, as a test of its own would have to start another server


def check_shutdown(server):
    """SIGTERM ends a running stream with an error, and the process with status 0."""
    with server.send(COMPLETIONS, FILLS_THE_QUEUE) as stream:
        server.process.terminate()
        last = [data for data in data_of(stream) if data != "[DONE]"][-1]
    assert json.loads(last)["error"]["type"] == "server_error"
    assert server.process.wait() == 0


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def test_health_and_models(server):
    assert server.answer("/health")["status"] == "ok"
    listing = server.answer("/v1/models")
    [model] = listing["data"]
    assert listing["object"] == "list"
    assert model.items() >= {"id": "tiny-qwen35moe", "object": "model", "max_model_len": CONTEXT}.items()
    assert model.keys() >= {"created", "owned_by"}
    assert server.answer("/v1/models/tiny-qwen35moe") == model
    assert server.answer("/v1/models/other", status=404)["error"]["code"] == "model_not_found"


def test_a_completion(server, greedy):
    reply = server.answer(COMPLETIONS, GREEDY | WITHOUT_EFFECT)
    assert reply.keys() >= {"id", "created"}
    assert (reply["object"], reply["model"]) == ("text_completion", "tiny-qwen35moe")
    [choice] = reply["choices"]
    assert choice.items() >= {"index": 0, "text": greedy.text, "finish_reason": "length", "logprobs": None}.items()
    assert reply["usage"].items() >= {"prompt_tokens": 4, "completion_tokens": 12, "total_tokens": 16}.items()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_streamed_completion(server, greedy):
    options = {"include_usage": True, "include_obfuscation": False}
    *chunks, last = server.events(COMPLETIONS, GREEDY | {"stream_options": options})
    assert "".join(text for chunk in chunks for text in texts(chunk)) == greedy.text
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 12)


def test_a_prompt_is_text_ids_or_a_list_of_either(server, greedy):
    text = bytes(PROMPT).decode()
    for prompt, count in [(text, 1), ([text, text], 2), ([PROMPT, PROMPT], 2)]:
        assert texts(server.answer(COMPLETIONS, GREEDY | {"prompt": prompt})) == [greedy.text] * count


def test_lengths(server):
    def generated(path, body):
        return server.answer(path, body | {"temperature": 0, "ignore_eos": True})["usage"]

    assert generated(COMPLETIONS, {"prompt": PROMPT})["completion_tokens"] == 16
    assert generated(COMPLETIONS, {"prompt": [1] * (CONTEXT - 4), "max_tokens": 9999})["total_tokens"] == CONTEXT
    assert generated(CHATS, {"messages": [{"role": "user", "content": "A" * 270}]})["total_tokens"] == CONTEXT
    assert generated(CHATS, {"messages": CHAT, "max_tokens": 5, "max_completion_tokens": 3})["completion_tokens"] == 3


def test_stop(server, greedy):
    word = next(piece for piece in greedy.pieces[3:] if piece.isascii() and piece)
    for stop in (word, ["never written" * 78] * 63 + [word]):
        [choice] = server.answer(COMPLETIONS, GREEDY | {"stop": stop})["choices"]
        assert (choice["text"], choice["finish_reason"]) == (greedy.text.partition(word)[0], "stop")


@pytest.mark.parametrize(("name", "value"), (FILTERS_THAT_LEAVE_ONE | PENALTIES_THAT_FORBID_REPEATS).items())
def test_sampling_is_the_engines_and_choices_take_the_next_seeds(server, engine, name, value):
    options = SAMPLED | {"logprobs": 2, "ignore_eos": True, name: value}
    expected = [engine.generate(PROMPT, max_new_tokens=40, **options | {"seed": seed}).text for seed in (1, 2)]
    assert texts(server.answer(COMPLETIONS, options | {"prompt": PROMPT, "max_tokens": 40, "n": 2})) == expected


def test_echo_scores_the_prompt(server, engine):
    body = {"prompt": "ABCD", "echo": True, "logprobs": 2, "max_tokens": 0}
    [choice] = server.answer(COMPLETIONS, body)["choices"]
    rated = choice["logprobs"]
    assert (choice["text"], rated["tokens"], rated["text_offset"]) == ("ABCD", list("ABCD"), [0, 1, 2, 3])
    assert rated["token_logprobs"][0] is None
    assert rated["token_logprobs"][1:] == pytest.approx(engine.score("ABCD", logprobs=2).logprobs, abs=1e-4)
    assert all(token in top for token, top in zip("BCD", rated["top_logprobs"][1:], strict=True))


def test_logprobs_of_a_chat(server, engine):
    expected = engine.chat(CHAT, max_new_tokens=4, logprobs=20, **SAMPLED)
    body = SAMPLED | {"messages": CHAT, "max_tokens": 4, "logprobs": True, "top_logprobs": 20}
    entries = server.answer(CHATS, body)["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    for entry in entries:
        assert len(entry["top_logprobs"]) == 20
        assert entry.keys() & entry["top_logprobs"][0].keys() >= {"token", "logprob", "bytes"}


def test_response_format(server, engine):
    def content(response_format):
        body = {"messages": CHAT, "temperature": 0, "max_tokens": 12, "response_format": response_format}
        return server.answer(CHATS, body)["choices"][0]["message"]["content"]

    schema = {"name": "verdict", "description": "Yes or no.", "strict": True, "schema": {"enum": ["yes", "no"]}}
    assert json.loads(content({"type": "json_schema", "json_schema": schema})) in ("yes", "no")
    assert content({"type": "json_object"}).lstrip().startswith("{")
    assert content({"type": "text"}) == engine.chat(CHAT, max_new_tokens=12).text


@pytest.mark.parametrize(
    ("body", "status", "details"),
    [
        (GREEDY | {"no_such_parameter": 1}, 400, {"param": "no_such_parameter", "code": "unsupported_parameter"}),
        (GREEDY | {"temperature": -1}, 400, {"param": "temperature", "type": "invalid_request_error"}),
        (GREEDY | {"prompt": [1] * (CONTEXT + 1)}, 400, {"code": "context_length_exceeded"}),
        ("{", 400, {}),
        ('{"metadata": ' + "[" * 101 + "]" * 101 + ', "prompt": "A"}', 400, {}),
    ],
    ids=["unknown", "out of range", "too long", "not JSON", "too deep"],
)
def test_refusals(server, body, status, details):
    error = server.answer(COMPLETIONS, body, status=status)["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    assert error.items() >= details.items()


def test_a_large_body_gets_413(server):
    assert server.answer(COMPLETIONS, "", headers={"Content-Length": "100001"}, status=413)["error"]["message"]


def test_a_page_from_another_site_gets_403(server):
    assert server.answer("/v1/models", headers={"Origin": "https://example.com"}, status=403)["error"]["message"]


def test_metrics(server):
    before = server.metrics()["strata_generated_tokens_total"]
    server.answer(COMPLETIONS, GREEDY)
    eventually(lambda: server.metrics()["strata_generated_tokens_total"] >= before + 12)
    assert server.metrics().keys() >= METRICS
    assert server.metrics()["strata_slots"] == SLOTS


def test_a_full_queue_gets_429_until_its_client_leaves(server):
    with server.send(COMPLETIONS, FILLS_THE_QUEUE) as stream:
        assert stream.readline()
        assert server.answer(COMPLETIONS, FILLS_THE_QUEUE, status=429)["error"]["type"] == "rate_limit_error"
    left = {"strata_requests_total{status=499}", "strata_replies_total{finish_reason=cancelled}"}
    eventually(lambda: server.metrics().keys() >= left)
    eventually(lambda: server.metrics()["strata_busy_slots"] == server.metrics()["strata_queue_length"] == 0)
