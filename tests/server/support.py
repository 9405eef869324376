"""A real server on loopback, in a thread, with the official client."""

import contextlib
import json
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
from tests.engine.support import eventually, scheduler_of

HELLO = [{"role": "user", "content": "hello"}]
USES_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions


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
    options = ServerOptions.of(port=0, **given)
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


class Gate:
    """Holds the scheduler before each step, so that a test decides what happens between two."""

    def __init__(self, scheduler):
        self._step, self._passes, self._open, self._done = scheduler.step, threading.Semaphore(0), False, 0

    def __call__(self):
        if not self._open:
            self._passes.acquire()
        self._step()
        self._done += 1

    def allow(self, steps):
        target = self._done + steps
        self._passes.release(steps)
        eventually(lambda: self._done == target)

    def open(self):
        self._open = True
        self._passes.release()


@contextlib.contextmanager
def gated(engine):
    scheduler = scheduler_of(engine)
    eventually(lambda: engine._loop._thread is None)
    scheduler.step = gate = Gate(scheduler)
    try:
        yield gate
    finally:
        del scheduler.step
        gate.open()
