"""Clients that stall or leave, and an engine that has died."""

import re
import socket
import threading

import pytest

from experiments.soak import CHAT, MESSAGES, RESPONSES, TEXT
from strata_jax import StrataError
from strata_jax.server import access, body, running
from strata_jax.server.options import ServerOptions
from strata_jax.text import sandbox
from tests.server.support import HELLO, eventually, serving

ENDLESS = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n" + b" " * 99999, b"408"),
        (b"POST /tokenize HTTP/1.1\r\nHost: loc", b""),
    ],
    ids=["in the body", "in the headers"],
)
def test_an_upload_that_stalls_is_dropped(stage, monkeypatch, sent, answer):
    monkeypatch.setattr(body, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(running, "_IDLE_CONNECTION_SECONDS", 0.5)
    with socket.create_connection(("127.0.0.1", stage.port), timeout=60) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read()[9:12] == answer


def test_a_slow_reply_is_not_taken_for_a_stall(puppet, monkeypatch):
    monkeypatch.setattr(running, "_IDLE_CONNECTION_SECONDS", 0.5)
    puppet.prompt_seconds = 1.2
    with serving(puppet) as site:
        assert site.fetch(CHAT, {"messages": HELLO})[0] == 200


@pytest.mark.parametrize("path", [CHAT, f"{MESSAGES}/count_tokens"])
def test_abandoned_work_stops_and_meanwhile_holds_up_nobody(puppet, monkeypatch, path):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 600)
    puppet.template = puppet.template.with_source(ENDLESS)
    prompt, rendering = puppet.template.prompt, set()

    def watched(*given, **named):
        rendering.add(threading.current_thread())
        try:
            return prompt(*given, **named)
        finally:
            rendering.remove(threading.current_thread())

    monkeypatch.setattr(puppet.template, "prompt", watched)
    with serving(puppet) as site:
        with site.sent(path, {"messages": HELLO}):
            eventually(lambda: rendering)
            assert site.fetch("/tokenize", {"content": "a"})[0] == 200
        eventually(lambda: not rendering)


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_huge_prompt_is_refused_from_its_beginning(stage, monkeypatch, path):
    def note(text, added):
        lengths.append(len(text))
        return encode(text, added)

    text, lengths, encode = "~" * 3_000_000, [], stage.engine.tokenizer._encode  # a token for each character
    monkeypatch.setattr(stage.engine.tokenizer, "_encode", note)
    status, reply = stage.fetch(
        path, {"prompt": text} if path == TEXT else {"messages": [HELLO[0] | {"content": text}]}
    )
    estimate = int(re.search(r"has (\d+) tokens", reply["error"]["message"])[1])
    assert (status, estimate, sum(lengths) < 100_000) == (400, pytest.approx(len(text), rel=0.01), True)


def test_once_the_engine_has_failed_requests_get_503(puppet, monkeypatch):
    async def only_when_asked(server, _):
        return server.should_exit

    monkeypatch.setattr(running.Server, "on_tick", only_when_asked)
    with serving(puppet) as site:
        puppet.failure = "a worker died"
        answers = [site.fetch(path, {"messages": HELLO}) for path in (CHAT, MESSAGES, RESPONSES)]
        health, puppet.failure = site.fetch("/health")[0], None
    assert [(status, reply["error"]["message"]) for status, reply in answers] == [
        (503, "the engine has stopped: a worker died")
    ] * 3
    assert health == 503


def test_and_the_server_ends_with_an_error(puppet):
    options, puppet.failure = ServerOptions.of(port=0), "a worker died"
    with access.listen(options) as listener, pytest.raises(StrataError, match="a worker died"):
        running.Server(puppet, options, {}, {}).serve_on(listener)
