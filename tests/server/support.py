"""A real server on loopback, in a thread, with the official client."""

import contextlib
import http.client
import json
import re
import threading
from typing import NamedTuple

import anthropic
import openai
import pytest

from experiments.soak import read_metrics, sent
from strata_jax import Engine
from strata_jax.server import access
from strata_jax.server.options import ServerOptions
from strata_jax.server.running import Server
from tests.engine.support import eventually

HELLO = [{"role": "user", "content": "hello"}]
USES_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Site(NamedTuple):
    engine: Engine
    server: Server
    port: int
    client: openai.OpenAI

    def chat(self, messages=HELLO, *, extra=None, **given):
        given = {"temperature": 0, "max_tokens": 24} | given
        return self.client.chat.completions.create(model="any", messages=messages, extra_body=extra, **given)

    def complete(self, prompt, *, extra=None, **given):
        given = {"temperature": 0} | given
        return self.client.completions.create(model="any", prompt=prompt, extra_body=extra, **given)

    def sent(self, path, body=None):
        return sent(self.port, path, json.dumps(body).encode() if isinstance(body, dict) else body)

    def fetch(self, path, body=None):
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def request(self, method, path, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, body and json.dumps(body), named)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def metrics(self):
        return read_metrics(self.port)


def client_for(port, api_key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key, max_retries=0, http_client=direct)


def anthropic_client(port, api_key="unused"):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}", api_key=api_key, max_retries=0, http_client=direct)


@contextlib.contextmanager
def serving(engine, sampling=(), variables=(), **given):
    options = ServerOptions.of(**{"port": 0} | given)
    server = Server(engine, options, dict(sampling), dict(variables))
    with access.listen(options) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.serve_on, args=[listener], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            with client_for(port) as client:
                yield Site(engine, server, port, client)
        finally:
            server.should_exit = True
            thread.join()


def named_events(site, path, body):
    with site.sent(path, body | {"stream": True}) as connection:
        found = re.findall(r"event: (.*)\ndata: (.*)\n\n", connection.getresponse().read().decode())
    assert all(name == json.loads(data)["type"] for name, data in found)
    return [json.loads(data) for _, data in found]


class Gate:
    """As a listener, it holds the engine's thread, so that a test decides what happens meanwhile."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *_):
        self.reached.set()
        self.opened.wait()


@contextlib.contextmanager
def gated(engine):
    """Requests wait, as behind a long prompt, until the block ends."""
    engine.submit([1], max_new_tokens=0, on_event=(gate := Gate()))
    try:
        eventually(gate.reached.is_set)
        yield
    finally:
        gate.opened.set()
