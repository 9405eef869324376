"""What `serve` answers before its model is ready."""

import contextlib
import socket
import threading

from experiments.soak import CHAT, MESSAGES
from strata_jax import Engine, progress
from strata_jax.cli.main import main
from strata_jax.server.running import Server
from tests.server.support import HELLO, Site


def test_503_with_the_progress_and_then_no_gap(puppet, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        site = Site(None, None, free.getsockname()[1], None)
    health, refusals, serve_on = [], [], Server.serve_on

    def load(*_, **__):
        with progress.reading("loading the draft head", 400) as advance:
            advance(100)
            health.append(site.fetch("/health"))
            long = {"messages": [{"role": "user", "content": "x" * (8 << 20)}]}
            refusals.extend(site.request("POST", path, long, Origin="http://ours.test") for path in (CHAT, MESSAGES))
        return contextlib.nullcontext(puppet)

    def serve_one_early_request(server, listener):
        def read():
            health.append(connection.getresponse().status)
            server.should_exit = True

        with site.sent(CHAT, {"messages": HELLO}) as connection:
            threading.Thread(target=read).start()
            serve_on(server, listener)

    puppet.warm_up = lambda **_: health.append(site.fetch("/health"))
    monkeypatch.setattr(Engine, "load", load)
    monkeypatch.setattr(Server, "serve_on", serve_one_early_request)
    assert main(["serve", "--model=any", f"--port={site.port}", "--cors-origin=http://ours.test"]) == 0

    assert [(status, state["status"], state["stage"], state["progress"]) for status, state in health[:2]] == [
        (503, "loading", "loading the draft head", 0.25),
        (503, "loading", "compiling", None),
    ]
    assert health[2:] == [200]
    for answer, kind in zip(refusals, (b"server_error", b"api_error"), strict=True):
        assert (answer.status, answer.headers["Retry-After"]) == (503, "5")
        assert answer.headers["Access-Control-Allow-Origin"] == "http://ours.test"
        assert b"not ready yet (loading the draft head, 25%)" in answer.body and kind in answer.body
