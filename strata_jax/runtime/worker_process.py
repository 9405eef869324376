"""What a worker process runs: it sees one device, calls the functions that it is sent, and keeps their results."""

import contextlib
import ctypes
import enum
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from strata_jax.decoding.state import Held
from strata_jax.runtime import channel, processes

type Key = tuple[int, int]  # a command's number, and a leaf's among its results

HEARTBEAT_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_LEAST_CPU_SECONDS = 1e-3  # between two heartbeats, for a command to count as going on

_HELD: dict[Key, Any] = {}


class Kind(enum.Enum):
    MAKE = "keep the result as one object"
    CALL = "keep each array of the result"
    ASK = "send the result back"


class Header(NamedTuple):
    number: int
    kind: Kind
    wants_reply: bool
    released: list[Key]


class Command(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Reply(NamedTuple):
    number: int  # of the command; 0 is a heartbeat
    value: Any = None  # for CALL, the result with a `Leaf` for each leaf
    error: BaseException | None = None
    awaited: bool = True
    is_stalled: bool = False  # since the last heartbeat, a command has neither computed nor waited for the device


class Leaf:
    """Describes an array, or with no shape a whole `Held` value."""

    def __init__(self, value: Any) -> None:
        self.shape, self.dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
        self.signature = repr([(each.shape, each.dtype) for each in jax.tree.leaves(value)])


def held(key: Key) -> Any:
    """What the parent's `Remote` unpickles to."""
    return _HELD[key]


def _keep(header: Header, result: Any) -> Any:
    if header.kind is Kind.ASK:
        return result
    if header.kind is Kind.MAKE:
        _HELD[header.number, 0] = result
        return None
    leaves, structure = jax.tree.flatten(result, is_leaf=lambda node: isinstance(node, Held))
    _HELD.update(((header.number, i), leaf) for i, leaf in enumerate(leaves))
    return jax.tree.unflatten(structure, map(Leaf, leaves)) if header.wants_reply else None


def _portable(error: Exception) -> Exception:
    """The error in a form that unpickles, with its traceback as a note."""
    note = "in the worker process:\n" + "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(str(error))
    error.add_note(note)
    return error


class _Server:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._working = False

    def beat(self) -> None:
        """Falls silent only if the process is frozen."""
        used = 0.0
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            before, used = used, time.process_time() - time.thread_time()
            is_stalled = self._working and used - before <= _LEAST_CPU_SECONDS
            with contextlib.suppress(OSError):  # the parent has gone, which `serve` sees too
                channel.write(self._connection, Reply(0, is_stalled=is_stalled))

    def _serve_one(self) -> None:
        with channel.read(self._connection) as message:
            header: Header = pickle.load(message)
            try:
                command: Command = pickle.load(message)
                self._working = command.function not in (processes.wait_for, processes.fetch)
                reply = Reply(header.number, _keep(header, command.function(*command.arguments, **command.options)))
            except Exception as error:
                reply = Reply(header.number, error=_portable(error), awaited=header.wants_reply)
        self._working = False
        for key in header.released:
            _HELD.pop(key, None)
        if header.wants_reply or reply.error:
            channel.write(self._connection, reply)

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._serve_one()


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    # The kernel then ends this process with the thread that started it, even if either is frozen or killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent:
        server = _Server(socket.socket(fileno=descriptor))
        threading.Thread(target=server.beat, daemon=True).start()
        server.serve()
    os._exit(0)  # without waiting for programs that may be waiting for the parent
