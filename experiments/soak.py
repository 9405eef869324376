"""Many clients against one server, in every protocol, a third of them rude. Exits with 1 if anything went wrong.

    python -m experiments.soak [--model M] [--requests 500] [--clients 16] [-- flags for strata-jax serve]

It starts its own server on loopback, by default with a tiny model of random weights. Every reply must equal, in text
and any log-probabilities, the one that the same request got alone, and /health must say ok throughout.
"""

import collections
import concurrent.futures
import contextlib
import http.client
import json
import math
import random
import re
import socket
import string
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from absl import flags
from prometheus_client.parser import text_string_to_metric_families

from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command
from strata_jax.runners.synth_gguf import generate
from strata_jax.server.access import STALL_SECONDS
from strata_jax.server.tickets import IDLE_SECONDS

type Json = dict[str, Any]

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
_SERVE = ["--batch=8", "--max-context=512", "--prefill=32", "--reuse-memory=8MiB"]  # checkpoints fill in the warm-up
_DISTINCT_REQUESTS = 32
_PATIENCE_SECONDS = 600  # a first request waits for the compiler
_SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
_LARGE_SCHEMA = {"type": "object", "properties": {f"key{n}": {"type": "boolean"} for n in range(200)}}
_TOO_LARGE_SCHEMA = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(1000)}}
_STALL_SECONDS = 2  # for which a stalled client reads nothing; it must then still get its whole reply
_UNREAD_CHOICES = 64  # as many as the queue holds by default
_STALLED_UPLOADS, _STALLED_BYTES = 20, 2 << 20
_HEALTH_SECONDS = 5  # within which /health must answer
_HEAVY = [  # each takes a while to prepare, and its client does not wait
    (CHAT, {"messages": [{"role": "system", "content": "a"}] * 19_999 + [{"role": "user", "content": "hi"}]}),
    (MESSAGES, {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * 9_999}),
    (RESPONSES, {"input": [{"type": "function_call_output", "call_id": "a", "output": "b"}] * 19_999}),
    (f"{MESSAGES}/count_tokens", {"messages": [{"role": "user", "content": "a"}] * 19_999}),
]
_MALFORMED = [
    b'{"messages": [{"role": "user", "cont',
    b"\xff\xfe\xfd",
    b"[" * 5000,
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    b'{"messages": [{"role": "user", "content": "hi"}], "temperature": "warm"}',
    b'{"messages": [{"role": "user", "content": "hi"}], "logit_bias": {"5": 101}}',
    json.dumps({"messages": [{"role": "user", "content": "1 " * 300_000}]}).encode(),
    json.dumps(
        {
            "messages": [{"role": "user", "content": "hi"}],
            "response_format": {"type": "json_object", "schema": _TOO_LARGE_SCHEMA},
        }
    ).encode(),
]


class Running(NamedTuple):
    process: subprocess.Popen[str]
    port: int
    log: list[str]


@contextlib.contextmanager
def running_server(serve_flags: Sequence[str]) -> Iterator[Running]:
    command = [sys.executable, "-m", "strata_jax", "serve", *serve_flags, "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        log: list[str] = []
        reader = threading.Thread(target=log.extend, args=[process.stderr])
        try:
            while not (log and (listening := re.match(r"listening on .*:(\d+)", log[-1]))):
                log.append(process.stderr.readline())
                if not log[-1]:
                    raise RuntimeError(f"the server did not start:\n{''.join(log)}")
            reader.start()
            yield Running(process, int(listening[1]), log)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            if reader.ident:
                reader.join()


@contextlib.contextmanager
def sent(port: int, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPConnection]:
    """A request that is under way. Leaving the block hangs up."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)) as connection:
        connection.request("GET" if body is None else "POST", path, body, {"Content-Type": "application/json"})
        yield connection


def read_metrics(port: int) -> dict[str, float]:
    """By name, followed by any labels' values: "strata_requests_total 200"."""
    with sent(port, "/metrics") as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {" ".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}


@contextlib.contextmanager
def never_read(port: int, body: Json) -> Iterator[None]:
    """A streamed chat of which nothing is read. Small segments keep both ends' buffers small, so they soon fill."""
    with socket.socket() as narrow:
        narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        narrow.connect(("127.0.0.1", port))
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.sock = narrow
        connection.request("POST", CHAT, json.dumps(body | {"stream": True}), {"Content-Type": "application/json"})
        yield


def _request(number: int) -> tuple[str, Json]:
    rng = random.Random(number)
    words = ("".join(rng.choices(string.ascii_lowercase, k=4)) for _ in range(rng.choice([2, 10, 60])))
    text = f"{number} {' '.join(words)}"
    length, messages = rng.randint(8, 40), [{"role": "user", "content": text}]
    body: Json = {"temperature": number // 4 % 2, "seed": number}
    schema = {0: _SCHEMA, 1: _LARGE_SCHEMA}.get(number % 5)
    if number % 4 == 0:
        return TEXT, body | {"prompt": text, "logprobs": 0, "max_tokens": length}
    if number % 4 == 1:
        if schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return MESSAGES, body | {"messages": messages, "max_tokens": length}
    if number % 4 == 2:
        if schema:
            body |= {"text": {"format": {"type": "json_schema", "schema": schema}}, "reasoning": {"effort": "none"}}
        return RESPONSES, body | {"input": messages, "max_output_tokens": length, "store": False}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        body["enable_thinking"] = False
    return CHAT, body | {"messages": messages, "logprobs": True, "max_tokens": length}


def _reply(port: int, number: int, stream: bool, stall: float = 0) -> Any:
    """What must not depend on the load or on streaming; or a description of the failure."""
    path, body = _request(number)
    with sent(port, path, json.dumps(body | {"stream": stream}).encode()) as connection:
        time.sleep(stall)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200 or re.search(r'^(data: \{"error"|event: error|event: response.failed)', text, re.M):
        return f"status {response.status}: {text[-300:]}"
    parts = [json.loads(each) for each in (re.findall(r"^data: (\{.*)", text, re.M) or [text])]
    parts = [each for each in parts if each.get("type") != "ping"]
    return {MESSAGES: _of_message, RESPONSES: _of_response}.get(path, _of_choices)(parts)


def _of_message(parts: list[Json]) -> Any:
    said = parts[0].get("content") or [each.get("delta", {}) for each in parts]
    ending = parts[-2]["delta"] if len(parts) > 1 else parts[0]
    return ["".join(each.get(key, "") for each in said) for key in ("thinking", "text")], ending["stop_reason"]


def _of_response(parts: list[Json]) -> Any:
    response = parts[-1].get("response", parts[-1])
    pieces = [each["delta"] for each in parts if "delta" in each]
    return "".join(pieces or [item["content"][0]["text"] for item in response["output"]]), response["status"]


def _of_choices(parts: list[Json]) -> Any:
    choices = [choice for each in parts for choice in each["choices"]]
    said = [each.get("message") or each.get("delta") or each for each in choices]
    rated = [each["logprobs"] or {} for each in choices]
    return (
        ["".join(each.get(key) or "" for each in said) for key in ("reasoning_content", "content", "text")],
        [value for each in rated for value in each.get("token_logprobs", each.get("content", []))],
        choices[-1]["finish_reason"],
    )


def _one_client_turn(port: int, alone: Sequence[Any], seed: int) -> str:
    """Makes a request, and names the outcome. A bad one starts with FAIL."""
    rng = random.Random(seed)
    number, stream = rng.randrange(len(alone)), rng.random() < 0.5
    stalls = seed % 20 == 1
    try:
        if seed % 10 == 0:
            with sent(port, CHAT, rng.choice(_MALFORMED)) as connection:
                status = connection.getresponse().status
            return "malformed, refused" if status == 400 else f"FAIL: status {status} for a malformed request"
        if seed % 20 == 2:
            path, body = rng.choice(_HEAVY)
            with sent(port, path, json.dumps(body).encode()):
                time.sleep(rng.uniform(0, 0.1))
            return "abandoned while it was prepared"
        if seed % 10 == 5:
            path, body = _request(number)
            longer = {"max_output_tokens" if path == RESPONSES else "max_tokens": 400}
            with sent(port, path, json.dumps(body | longer | {"stream": stream}).encode()) as connection:
                if stream:
                    with connection.getresponse() as response:
                        response.read(rng.randrange(2000))
                else:
                    time.sleep(rng.uniform(0, 0.5))
            return "disconnected"
        reply = _reply(port, number, stream or stalls, _STALL_SECONDS * stalls)
    except (OSError, http.client.HTTPException) as error:
        return f"FAIL: {error!r}"
    if reply != alone[number]:
        return f"FAIL: request {number} gave {reply!r:.200}"
    return "right reply after a stall" if stalls else "right reply"


def _total(metrics: dict[str, float], prefix: str) -> float:
    return sum(value for name, value in metrics.items() if name.startswith(prefix))


@contextlib.contextmanager
def _stalled_stream(port: int) -> Iterator[bool]:
    """Fills the queue for a client that never reads, and waits for that work. Gives whether the stream is stuck."""
    start = read_metrics(port)

    def added(prefix: str) -> float:
        return _total(read_metrics(port), prefix) - _total(start, prefix)

    body = {"messages": [{"role": "user", "content": "hi"}], "n": _UNREAD_CHOICES, "max_tokens": 8, "ignore_eos": True}
    with never_read(port, body | {"logprobs": True, "top_logprobs": 20}):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while added("strata_replies_total") < _UNREAD_CHOICES and time.monotonic() < deadline:
            if added("strata_requests_total"):  # it was refused or dropped
                break
            time.sleep(0.1)
        yield not added("strata_requests_total")


def _stalled_uploads(port: int, stack: contextlib.ExitStack, count: int) -> Callable[[], int]:
    """Starts bodies that never end. Gives a function that waits for the server's patience, and counts its 408s."""
    connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(count)]
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2 * _STALLED_BYTES}\r\n\r\n"
    for connection in connections:
        connection.sendall(head.encode() + b" " * _STALLED_BYTES)
    deadline = time.monotonic() + 2 * STALL_SECONDS

    def is_dropped(connection: socket.socket) -> bool:
        connection.settimeout(max(0.1, deadline - time.monotonic()))
        try:
            return connection.recv(12).endswith(b"408")
        except OSError:
            return False

    return lambda: sum(map(is_dropped, connections))


@contextlib.contextmanager
def _watching_health(port: int) -> Iterator[list[float]]:
    """Gives the seconds that each answer took; infinity for one that was not ok."""
    waits: list[float] = []
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.2):
            start = time.monotonic()
            try:
                with sent(port, "/health") as connection:
                    is_ok = connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                is_ok = False
            waits.append(time.monotonic() - start if is_ok else math.inf)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield waits
    finally:
        ended.set()
        watcher.join()


def _settled(server: Running) -> tuple[dict[str, float], float]:
    """The metrics and the resident MiB once nothing runs, or after 30 seconds."""
    for _ in range(300):
        metrics = read_metrics(server.port)
        if not metrics["strata_busy_slots"] + metrics["strata_queue_length"]:
            break
        time.sleep(0.1)
    time.sleep(2 * IDLE_SECONDS)
    return metrics, psutil.Process(server.process.pid).memory_info().rss / 2**20


def soak(server: Running, requests: int, clients: int, warm_up: int, allowed_growth: float, uploads: int) -> list[str]:
    """Prints a report and returns the failures."""
    alone = [_reply(server.port, number, stream=False) for number in range(_DISTINCT_REQUESTS)]
    if failed := [each for each in alone if isinstance(each, str)]:
        return failed
    if len(set(map(repr, alone))) < len(alone):
        return ["different requests got the same reply, so a mix-up would not show"]

    def crowd(seeds: range) -> collections.Counter[str]:
        with concurrent.futures.ThreadPoolExecutor(clients) as pool:
            return collections.Counter(pool.map(lambda seed: _one_client_turn(server.port, alone, seed), seeds))

    with _stalled_stream(server.port) as stalled:  # if it kept its places, the others would get 429
        early = crowd(range(warm_up))
    _, before = _settled(server)
    with _watching_health(server.port) as health_waits, contextlib.ExitStack() as stack:
        count_dropped = _stalled_uploads(server.port, stack, uploads)
        outcomes = crowd(range(warm_up, warm_up + requests))
        dropped = count_dropped()
    slowest_health = max(health_waits, default=0)
    metrics, after = _settled(server)
    stuck = metrics["strata_busy_slots"] + metrics["strata_queue_length"]
    errors = _total(metrics, "strata_requests_total 5")
    print(f"{requests} requests from {clients} clients, after {warm_up} to warm up: {dict(outcomes)}")
    print(f"replies cancelled, warm-up included: {metrics.get('strata_replies_total cancelled', 0):.0f}")
    print(f"5xx replies: {errors:.0f}; slots or queue places still held: {stuck:.0f}")
    print(f"stalled uploads dropped: {dropped} of {uploads}")
    print(f"/health: {len(health_waits)} answers, the slowest after {slowest_health:.2f} s")
    print(f"resident memory: {before:.1f} MiB after the warm-up, {after:.1f} MiB at the end")
    checks = {
        "the server answered with a 5xx": errors,
        "a slot is stuck": stuck,
        "a stalled upload was kept": dropped < uploads,
        f"/health did not say ok within {_HEALTH_SECONDS} s": slowest_health > _HEALTH_SECONDS,
        "the stream that is never read ended early, so it tested nothing": not stalled,
        f"memory grew by more than {allowed_growth:g} MiB": after - before > allowed_growth,
    }
    return [each for each in early + outcomes if each.startswith("FAIL")] + [name for name in checks if checks[name]]


def main(serve_flags: Sequence[str]) -> bool:
    given = flags.FLAGS
    with tempfile.TemporaryDirectory() as folder:
        model = given.model or generate("tiny-qwen35moe", Path(folder) / "random.gguf")
        with running_server([f"--model={model}", *_SERVE, *serve_flags]) as server:
            failures = soak(
                server, given.requests, given.clients, given.warm_up, given.allowed_growth, _STALLED_UPLOADS
            )
    if server.process.returncode or any(line.startswith("Traceback") for line in server.log):
        failures.append(f"the server ended with {server.process.returncode}:\n{''.join(server.log[-40:])}")
    print("\n".join([provenance.sentence(), *failures, "FAIL" if failures else "PASS"]))
    return not failures


if __name__ == "__main__":  # flags are global, so importing this module defines none
    flags.DEFINE_string("model", None, "The model to serve. Default: a tiny one with random weights.")
    flags.DEFINE_integer("requests", 500, "Requests after the warm-up.", lower_bound=1)
    flags.DEFINE_integer("clients", 16, "Clients at once.", lower_bound=1)
    flags.DEFINE_integer("warm_up", 200, "Requests before memory is first measured.", lower_bound=0)
    flags.DEFINE_float("allowed_growth", 16, "MiB by which resident memory may end above its level after the warm-up.")
    Command(__doc__, main, takes_arguments=True).run_as_script()
