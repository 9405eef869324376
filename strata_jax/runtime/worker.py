"""A device that a worker process drives, as its parent sees it.

One JAX process can compile for only one GPU architecture, so a card of another gets a process that sees only it.
"""

import collections
import itertools
import math
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from strata_jax.errors import StrataError
from strata_jax.placement.allocator import worker_environment
from strata_jax.placement.devices import Capability
from strata_jax.runtime import channel, worker_process
from strata_jax.runtime.processes import Process
from strata_jax.runtime.worker_process import HEARTBEAT_SECONDS, Command, Header, Key, Kind, Leaf, Reply

SILENCE_SECONDS = 5  # after which a worker counts as hung
STALL_SECONDS = 15  # likewise. XLA sleeps for 10 before it reports that a card is out of memory.
_START_SECONDS = 120  # for its imports, before its first heartbeat
_MAIN = "from strata_jax.runtime.worker_process import main; main()"


class Remote:
    """Stands for an array or an object in a worker, which lets go of it when this is dropped."""

    __slots__ = ("dtype", "key", "process", "shape", "signature")

    def __init__(self, process: "Worker", key: Key, leaf: Leaf | None = None) -> None:
        self.process, self.key = process, key
        self.shape: Any = leaf and leaf.shape
        self.dtype: Any = leaf and leaf.dtype
        self.signature: Hashable = leaf.signature if leaf else key  # all that a result's shape depends on

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        return worker_process.held, (self.key,)

    def __del__(self) -> None:
        self.process.released.append(self.key)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Remote):
        return leaf.signature
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _environment(device: Capability, budget: int) -> dict[str, str]:
    """The worker imports what this process would, and sees its one device."""
    environment = worker_environment(budget, device.total_bytes)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if device.platform == "cpu":
        return environment | {"JAX_PLATFORMS": "cpu"}
    ordinal, visible = device.device.local_hardware_id, os.environ.get("CUDA_VISIBLE_DEVICES")
    return environment | {"CUDA_VISIBLE_DEVICES": visible.split(",")[ordinal] if visible else str(ordinal)}


class Worker(Process):
    """One thread at a time sends commands. Another starts the process, reads its replies and watches it."""

    def __init__(self, capability: Capability, budget: int) -> None:
        """`budget` is the memory of the device that it may use."""
        self.capability = capability
        self.released: collections.deque[Key] = collections.deque()
        self.on_failure: Callable[[], None] = lambda: None  # to end the waits for what will now never come
        self.process: subprocess.Popen[bytes] | None = None
        self._failure: BaseException | None = None  # of a command that nobody waited for
        self._numbers = itertools.count(1)
        self._result_shapes: dict[Hashable, tuple[list[Leaf], Any]] = {}
        self._replies: dict[int, Reply] = {}
        self._news = threading.Condition()
        self._connection, theirs = channel.socket_pair()
        self._watcher = threading.Thread(
            target=self._watch, args=(theirs, _environment(capability, budget)), name="strata-jax worker", daemon=True
        )
        self._watcher.start()

    def _read_replies(self) -> str:
        """Until the worker ends, falls silent or stalls. Returns which."""
        poller, limit = select.poll(), _START_SECONDS
        silence = stall = 0.0
        poller.register(self._connection, select.POLLIN)
        while silence < limit:
            if not poller.poll(1000 * HEARTBEAT_SECONDS):
                silence += HEARTBEAT_SECONDS  # counted, not clocked, as this process may have been suspended
                continue
            try:
                with channel.read(self._connection) as message:
                    reply: Reply = pickle.load(message)
            except EOFError:
                return "ended"
            silence, limit = 0.0, SILENCE_SECONDS
            stall = stall + HEARTBEAT_SECONDS if reply.is_stalled else 0.0
            if stall >= STALL_SECONDS:
                return f"hung: its work made no progress for {STALL_SECONDS} s"
            if not reply.awaited:
                self._failure = self._failure or reply.error
                self.on_failure()
            elif reply.number:
                with self._news:
                    self._replies[reply.number] = reply
                    self._news.notify_all()
        return f"hung: it gave no sign of life for {limit} s"

    def _watch(self, theirs: socket.socket, environment: dict[str, str]) -> None:
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), str(os.getpid())],
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            fate = self._read_replies()
            if fate == "ended":
                code = self.process.wait(SILENCE_SECONDS)
                fate = f"died of {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        except Exception as error:
            fate = f"failed: {error}"
        with self._news:
            self.ended = StrataError(f"the worker process for {self.capability.name} {fate}. Load the model again")
            self._news.notify_all()
        self.on_failure()
        self.on_failure = lambda: None
        if self.process:
            self.process.kill()
            self.process.wait()

    def check(self) -> None:
        if self.ended:
            raise StrataError(*self.ended.args)
        if self._failure:
            raise self._failure

    def recover(self) -> None:
        if self._failure and not self.ended:
            # Once this is answered, every command before it has reported its failure.
            self._await(self._send(Kind.ASK, Command(int, (), {}), wants_reply=True))
            self._failure = None

    def _send(self, kind: Kind, command: Command, *, wants_reply: bool) -> int:
        released = [self.released.popleft() for _ in range(len(self.released))]
        header = Header(next(self._numbers), kind, wants_reply, released)
        try:
            channel.write(self._connection, header, command)
        except ConnectionError:
            self._watcher.join()
            self.check()
        return header.number

    def _await(self, number: int) -> Reply:
        with self._news:
            self._news.wait_for(lambda: number in self._replies or self.ended)
            return self._replies.pop(number, Reply(number))

    def _round_trip(self, kind: Kind, command: Command) -> Reply:
        self.check()
        reply = self._await(self._send(kind, command, wants_reply=True))
        self.check()  # first, as an earlier failure would be the cause of this one
        if reply.error:
            raise reply.error
        return reply

    def make(self, build: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return Remote(self, (self._round_trip(Kind.MAKE, Command(build, arguments, options)).number, 0))

    def ask(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return self._round_trip(Kind.ASK, Command(function, arguments, options)).value

    def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """The first call of each shape waits: it compiles, and tells the shape of the result. Later ones do not."""
        command = Command(function, arguments, options)
        leaves, structure = jax.tree.flatten(command)
        signature = structure, *map(_signature, leaves)
        if signature in self._result_shapes:
            self.check()
            number = self._send(Kind.CALL, command, wants_reply=False)
        else:
            reply = self._round_trip(Kind.CALL, command)
            number, self._result_shapes[signature] = reply.number, jax.tree.flatten(reply.value)
        described, structure = self._result_shapes[signature]
        return structure.unflatten(Remote(self, (number, i), leaf) for i, leaf in enumerate(described))

    def close(self) -> None:
        while self._watcher.is_alive() and self._watcher is not threading.current_thread():
            if self.process:
                self.process.kill()
            self._watcher.join(HEARTBEAT_SECONDS)
        self._connection.close()
