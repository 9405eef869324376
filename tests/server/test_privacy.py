"""Requests from different people share nothing, and other sites' pages stay out."""

import json
import logging
import zlib

import openai
import pytest

from experiments.soak import CHAT, MESSAGES, RESPONSES, TEXT
from strata_jax import StrataError
from strata_jax.server import access
from strata_jax.server.options import ServerOptions
from tests.server.support import HELLO, client_for, eventually, serving


def claude_code(device, session):
    return {"metadata": {"user_id": json.dumps({"device_id": device, "account_uuid": "", "session_id": session})}}


def older_claude_code(user, session):
    return {"metadata": {"user_id": f"user_{user}_account__session_{session}"}}


@pytest.fixture(scope="module")
def two_keys(scripted_engine):
    with serving(scripted_engine, api_key=["one", "two"]) as site:
        yield site


@pytest.mark.parametrize(
    ("path", "first", "second", "shared"),
    [
        (CHAT, {}, {}, True),
        *((path, {}, {"key": "two"}, False) for path in (CHAT, TEXT, MESSAGES, RESPONSES)),
        *((path, {"cache_salt": "a"}, {"cache_salt": "b"}, False) for path in (CHAT, MESSAGES)),
        *((path, {"user": "a"}, {"user": "b"}, False) for path in (CHAT, TEXT, RESPONSES)),
        (RESPONSES, {"safety_identifier": "a"}, {}, False),
        (CHAT, {"user": "a"}, {"safety_identifier": "a"}, True),
        (CHAT, {"user": "a"}, {"cache_salt": "a"}, False),
        (CHAT, {"user": "a", "cache_salt": "bc"}, {"user": "ab", "cache_salt": "c"}, False),
        (MESSAGES, claude_code("a", "1"), claude_code("a", "2"), True),
        (MESSAGES, claude_code("a", "1"), claude_code("b", "1"), False),
        (MESSAGES, older_claude_code("a", "1f-1"), older_claude_code("a", "2e-2"), True),
        (MESSAGES, older_claude_code("a", "1f-1"), older_claude_code("b", "1f-1"), False),
    ],
)
def test_a_right_guess_reuses_only_ones_own_prompt(two_keys, request, path, first, second, shared):
    secret = f"{zlib.crc32(request.node.callspec.id.encode()):010}" * 4  # 40 tokens, and other ones in each case
    given = {TEXT: {"prompt": secret}, RESPONSES: {"input": secret}}.get(path)
    body = given or {"messages": [{"role": "user", "content": secret}]}
    body["max_output_tokens" if path == RESPONSES else "max_tokens"] = 1

    def reused(more):
        fields = {name: value for name, value in more.items() if name != "key"}
        answer = two_keys.request("POST", path, body | fields | {"temperature": 0}, x_api_key=more.get("key", "one"))
        return json.loads(answer.body)["timings"]["cache_n"]

    reused(first)
    assert (reused(second) > 24) == shared
    assert reused(first) > 24


def test_a_stored_response_belongs_to_its_key(puppet):
    with serving(puppet, api_key=["one", "two"]) as site:
        mine, theirs = (client_for(site.port, key).responses for key in ("one", "two"))
        response = mine.create(model="any", input="a")
        uses = [
            lambda responses: responses.retrieve(response.id),
            lambda responses: responses.create(model="any", input="b", previous_response_id=response.id),
            lambda responses: responses.create(model="any", input=[{"id": response.output[-1].id}, *HELLO]),
            lambda responses: responses.delete(response.id),
        ]
        assert mine.retrieve(response.id) == response
        for use in uses:
            with pytest.raises(openai.APIStatusError, match="not stored"):
                use(theirs)
            use(mine)
        for use in uses:
            with pytest.raises(openai.APIStatusError, match="not stored"):
                use(mine)


@pytest.mark.parametrize("path", ["/stats", "/metrics", "/props", "/v1/models"])
def test_without_a_key_only_loopback_names_are_answered(site, path):
    hosts = {"localhost:1": 200, "127.0.0.1": 200, "[::1]:80": 200, "rebound.example:80": 403, "localhost.example": 403}
    assert {host: site.request("GET", path, Host=host).status for host in hosts} == hosts


@pytest.mark.parametrize("given", [{"api_key": "one"}, {"allow_no_api_key": True}])
def test_other_names_are_the_operators_choice(given):
    access.check_request({"host": "proxy.example", "x-api-key": "one"}, ServerOptions.of(**given))


def test_cors(puppet):
    invited, other = "https://chat.example", "https://other.example"
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    with serving(puppet, cors_origin=["https://Chat.example:443/", "http://second.example"]) as site:
        answers = [
            site.request("OPTIONS", CHAT, Origin=invited, **asking),
            site.request("POST", CHAT, {"messages": HELLO, "stream": True}, Origin=invited),
            site.request("POST", CHAT, {"messages": []}, Origin=invited),
            site.request("OPTIONS", CHAT, Origin=other, **asking),
            site.request("POST", CHAT, {"messages": HELLO}, Origin=other),
        ]
    outcomes = [(each.status, each.headers["Access-Control-Allow-Origin"]) for each in answers]
    assert outcomes == [(200, invited), (200, invited), (400, invited), (400, None), (403, None)]
    with pytest.raises(StrataError, match="without a path"):
        ServerOptions.of(cors_origin="chat.example")
    with pytest.raises(StrataError, match="every site"):
        access.check_exposure("127.0.0.1", ServerOptions.of(cors_origin="*"))


@pytest.mark.parametrize(
    ("path", "body", "line"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "secret"}]}, "prompt tokens (0 reused) at "),
        (CHAT, {"messages": [{"role": "user", "content": "secret\ud800"}]}, "; the text is not valid Unicode"),
        (CHAT, {"messages": [{"role": "secret", "content": ""}]}, "; messages[0] has the role"),
        (CHAT, {f"field{number}" * 99: 1 for number in range(999)}, "POST /v1/chat/completions 400 in "),
        ("/%0Aforged" + "a" * 9999, None, "GET /\\nforgedaaa"),
    ],
    ids=range(5),
)
def test_one_short_line_of_log_for_a_request_and_no_text(stage, caplog, path, body, line):
    with caplog.at_level(logging.INFO, "strata_jax.server.request_log"):
        stage.fetch("/health")
        stage.fetch(path, body)
        eventually(lambda: caplog.messages)
    [logged] = caplog.messages
    assert line in logged and len(logged) < 500 and "secret" not in logged and "Hi." not in logged
