"""A `strata-jax serve` process on a free loopback port."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tests.released.models import LOAD_FLAGS

PATIENCE = 300  # seconds; only a hang takes that long


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    key: str

    def send(self, path, body=None, headers=None):
        """GET, or POST if there is a body. Closing the response disconnects."""
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers | {"Connection": "close"})
        return connection.getresponse()

    def answer(self, path, body=None, *, status=200, headers=None):
        with self.send(path, body, headers) as response:
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def events(self, path, body):
        with self.send(path, body | {"stream": True}) as response:
            assert response.headers["Content-Type"].startswith("text/event-stream")
            *chunks, last = data_of(response)
        assert last == "[DONE]"
        return list(map(json.loads, chunks))

    def metrics(self):
        """By name, such as strata_slots or strata_requests_total{status=200}."""
        with self.send("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            sample.name + "".join(f"{{{label}={value}}}" for label, value in sample.labels.items()): sample.value
            for family in families
            for sample in family.samples
        }


def data_of(stream):
    return [line.decode().removeprefix("data:").strip() for line in stream if line.startswith(b"data:")]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outcome


@contextlib.contextmanager
def serving(model, log, *flags, key=""):
    words = [sys.executable, "-m", "strata_jax", "serve", "--model", model, "--port=0", *LOAD_FLAGS, *flags]
    words.append("--cpu-devices=3")  # as in this process, whose compiled programs it can then use

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on http://127\.0\.0\.1:(\d+)\s", log.read_text())

    environment = os.environ | {"STRATA_API_KEY": key}
    with log.open("w") as errors, subprocess.Popen(words, stderr=errors, env=environment) as process:
        try:
            yield Server(process, int(eventually(address)[1]), key)
        finally:
            process.kill()
