import contextlib
import http.client
import json
import random

import openai
import pytest

from experiments.soak import CHAT, TEXT
from strata_jax import StrataError
from strata_jax.server import access
from strata_jax.server.options import ServerOptions
from tests.server.models import CONTEXT
from tests.server.support import HELLO, USES_COMPLETIONS, client_for, serving

pytestmark = USES_COMPLETIONS

TOOL = {"type": "function", "function": {"name": "clock"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": value}}}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"logit_bias": {"5": 101}}, "a number from -100 to 100"),
        ({"logit_bias": [["Hello", 1]]}, "token ids"),
        ({"logit_bias": [5]}, "must map token ids to numbers"),
        ({"logit_bias": {"99999": 1}}, "99999 in logit_bias is not a token id"),
        ({"mirostat": 2}, "mirostat is not supported"),
        ({"functions": [TOOL["function"]]}, "functions is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"tool_choice": "required"}, "no such function"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "other"}}}, "a call of 'other'"),
        ({"tools": [TOOL], "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"max_tokens": 1, "n_predict": 2}, "two names"),
        (
            schema({"$defs": {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(1000)}, "$ref": "#/$defs/d0"}),
            "too large",
        ),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        (schema({"type": "sonnet"}), "schema cannot be followed"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stop": ""}, "stop"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"grammar": "root ::= other"}, "not valid GBNF"),
        ({"grammar": 'root ::= "a"'} | schema({}), "not to both"),
        ({"add_generation_prompt": False}, "continue_final_message"),
        ({"messages": HELLO * 20_001}, "limit is 20,000"),
        ({"n": 10**9}, "choices"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "robot", "content": "hi"}]}, "robot"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "without a picture encoder"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
    ],
)
def test_a_bad_chat_request(site, given, cause):
    status, reply = site.fetch(CHAT, {"messages": HELLO, "stream": True} | given)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert cause in reply["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": [1, 1024]}, 400, "ids 0 to 1023"),
        (TEXT, {"prompt": [1, "2"]}, 400, "prompt must be"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (TEXT, {"prompt": "a", "best_of": 2}, 400, "best_of"),
        (TEXT, b"", 400, "not valid JSON"),
        (TEXT, b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (TEXT, b'{"prompt": "a", "top_p": NaN}', 400, "NaN"),
        (TEXT, b"[]", 400, "JSON object"),
        pytest.param(TEXT, b"[" * 10**6, 400, "nested", id="far too deep"),
        pytest.param(TEXT, b'{"a":' * 101 + b"1" + b"}" * 101, 400, "nested", id="just too deep"),
        (TEXT, None, 405, "GET /v1/completions"),
        ("/v1/other", {}, 404, "/v1/other"),
        ("/v1/embeddings", {}, 501, "no embeddings"),
        ("/v1/audio/speech", {}, 501, "no audio"),
        ("/v1/responses/compact", {}, 501, "no such operation"),
        ("/v1/responses/resp_1", None, 404, "not stored"),
        (CHAT, b'{"response_format": {"type": "json_object", "schema": {"maximum": 1e999}}}', 400, "too large"),
        ("/v1/responses", b'{"input": "a", "metadata": {"a": -1e999}}', 400, "too large"),
        ("/v1/models/other", None, 404, "random"),
    ],
)
def test_other_bad_requests(site, path, body, status, cause):
    got, reply = site.fetch(path, body)
    assert got == status
    assert cause in reply["error"]["message"]


def test_a_prompt_past_the_context(site):
    with pytest.raises(
        openai.BadRequestError, match=f"maximum context length is {CONTEXT} tokens.* {CONTEXT + 1} "
    ) as refusal:
        site.complete([7] * (CONTEXT + 1))
    assert refusal.value.code == "context_length_exceeded"


def test_what_changes_nothing_is_accepted(site):
    neutral = {"user": "me", "store": False, "logit_bias": {}, "tools": [], "stop": None, "audio": None, "top_k": -1}
    assert site.chat(extra=neutral).choices == site.chat().choices


def test_no_wrong_type_is_a_server_error(site):
    rng, values = random.Random(0), [None, True, -1, 2.5, 2**70, "", "\ud800", [], [[]], [None], {}, {"\ud800": {}}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}
    chat = {"messages": [*HELLO, call], "tools": [TOOL], "tool_choice": "none", "stop": ["x"], "n": 1, "seed": 1}
    chat |= {"chat_template_kwargs": {"enable_thinking": False}, "stream_options": {}} | schema({"type": "object"})
    statuses = set()
    for path, valid in [(CHAT, chat), (CHAT, {"messages": HELLO, "tools": [TOOL]}), (TEXT, {"prompt": [[1]]})] * 100:
        node = body = json.loads(json.dumps(valid))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.3:
                break
            node = node[key]
        node[key] = rng.choice(values)
        status, reply = site.fetch(path, body | {"max_tokens": 0})
        assert status in (200, 400), (body, reply)
        statuses.add(status)
    assert statuses == {200, 400}


def test_a_large_body_is_refused_unread(scripted_engine):
    with serving(scripted_engine, max_body="10kB") as site:
        with pytest.raises(openai.APIStatusError, match="10000 bytes") as refusal:
            site.complete("a" * 10**6)
        assert refusal.value.status_code == 413
        declared, chunked = {"headers": {"Content-Length": str(10**12)}}, {"body": iter([b" " * 6000] * 2)}
        for how in (declared, chunked):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", site.port)) as connection:
                connection.request("POST", TEXT, **how)
                assert connection.getresponse().status == 413


def test_the_api_key(scripted_engine):
    with serving(scripted_engine, api_key="sesame") as site:
        with pytest.raises(openai.AuthenticationError):
            site.chat()
        assert [site.fetch(path)[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
        with client_for(site.port, "sesame") as client:
            assert site._replace(client=client).chat().choices[0].finish_reason == "stop"


def test_without_a_key_other_sites_pages_are_refused(site):
    with pytest.raises(openai.PermissionDeniedError):
        site.chat(extra_headers={"Origin": "http://localhost.example"})
    assert site.chat(extra_headers={"Origin": "http://localhost:3000"}).choices


def test_only_loopback_is_open_by_default():
    access.check_exposure(ServerOptions().host, ServerOptions())
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        with pytest.raises(StrataError, match="--api-key"):
            access.check_exposure(address, ServerOptions())
        access.check_exposure(address, ServerOptions.of(api_key="sesame"))
        access.check_exposure(address, ServerOptions(allow_no_api_key=True))
