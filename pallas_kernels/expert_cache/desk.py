"""Where a running program asks the host to read experts from disk, and waits until it has.

The memory is int32[1 + most experts + 1, 4]. Row 0 has the counters. Each later row is a `Read`, up to one whose
expert is -1.
"""

import time
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.simt import Implementation, Mapped, memory_of

MOST_READS = 1024  # in one request
DESK_SHAPE = (1 + MOST_READS + 1, 4)
PATIENCE_SECONDS = 120  # the host gives up on a disk much sooner; this is for a host that has stopped
_ASKED, _ANSWERED, _CLOSED, _READS = range(4)  # columns of row 0
_THREADS = 128
_POLL_SECONDS = 1e-4


class Read(NamedTuple):
    layer: int
    expert: int
    row: int  # of the arena, at which it is to begin


class Desk:
    """The host's side. The memory starts as zeros."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self._counters = memory, memory[0]

    @property
    def reads(self) -> int:
        """That have been answered. The count wraps at 2^32."""
        return int(self._counters.view(np.uint32)[_READS])

    @property
    def is_closed(self) -> bool:
        """If so, programs go on without their experts, and nothing that they make may be used."""
        return bool(self._counters[_CLOSED])

    def close(self) -> None:
        self._counters[_CLOSED] = 1

    def request(self) -> list[Read]:
        """What a program is waiting for, if anything."""
        if self._counters[_ASKED] == self._counters[_ANSWERED]:
            return []
        reads: list[Read] = []
        while (row := self.memory[1 + len(reads)].tolist())[1] >= 0:
            reads.append(Read(*row[:3]))
        return reads

    def answer(self, count: int) -> None:
        self._counters.view(np.uint32)[_READS] = (self.reads + count) % 2**32
        self._counters[_ANSWERED] = self._counters[_ASKED]

    def ask(self, layer: np.ndarray, moves: np.ndarray) -> None:
        """What the kernel does, in NumPy."""
        self.memory[1 : 1 + len(moves), 0], self.memory[1 : 1 + len(moves), 1:3] = layer, moves
        self._counters[_ASKED] ^= 1
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._counters[_ASKED] != self._counters[_ANSWERED] and not self.is_closed:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                self.close()


class Awaited(NamedTuple):
    """A request whose answer no kernel has waited for yet, and the list of copies that depends on it."""

    desk: Any
    ready: Any  # int32[1]: how many of the copies need no read. They come first.


def post(desk: simt.Buffer, layer: Array, moves: simt.Buffer, threads: int) -> None:
    """The first half of `ask`, by all threads of a kernel's one block."""
    thread = simt.thread_index()

    @simt.when(simt.load_one(moves) >= 0)  # otherwise nothing crosses the link
    def _() -> None:
        for first in range(0, moves.shape[0], threads):
            exists = first + thread < moves.shape[0]
            expert, row = simt.load(moves, first + thread, words=2, mask=exists)
            simt.store(desk, 1 + first + thread, values=[layer, expert, row, jnp.int32(0)], mask=exists)
        simt.barrier()

        @simt.when(thread < simt.WARP)
        def _() -> None:
            asked = simt.load_one(desk, 0, _ASKED) ^ 1
            simt.fence()  # the list must be there before the counter says so
            simt.store(desk, 0, _ASKED, values=[asked], mask=thread == 0)


def wait(desk: simt.Buffer) -> None:
    """The second half, by any whole warps."""
    began = simt.milliseconds()

    def look(_: object = None) -> list[Array]:
        return simt.load(desk, 0, words=4)

    def is_unanswered(counters: list[Array]) -> Array:
        return (counters[_ANSWERED] != counters[_ASKED]) & (counters[_CLOSED] == 0)

    def keeps_waiting(counters: list[Array]) -> Array:
        has_time = simt.milliseconds() - began < 1000 * PATIENCE_SECONDS
        return simt.shuffle(jnp.where(is_unanswered(counters) & has_time, 1, 0), 0) == 1

    counters, is_first_lane = lax.while_loop(keeps_waiting, look, look()), simt.thread_index() & simt.WARP - 1 == 0
    simt.store(desk, 0, _CLOSED, values=[jnp.int32(1)], mask=is_first_lane & is_unanswered(counters))
    simt.fence()  # the experts are read after the answer


def _ask(memory: SimpleNamespace) -> None:
    simt.store(memory.token, values=[jnp.int32(0)], mask=simt.thread_index() == 0)
    post(memory.desk, simt.load_one(memory.layer), memory.moves, _THREADS)
    simt.barrier()
    simt.when((simt.load_one(memory.moves) >= 0) & (simt.thread_index() < simt.WARP))(lambda: wait(memory.desk))


def _ask_from_callback(handle: np.ndarray, layer: np.ndarray, moves: np.ndarray) -> np.ndarray:
    Desk(memory_of(handle)).ask(np.asarray(layer), np.asarray(moves))
    return np.zeros(1, np.int32)


def ask(desk: Mapped, layer: Array, moves: Array, *, implementation: Implementation) -> Array:
    """Wait until the host has read these experts of a layer. `moves` has each one's number and row, and then -1.

    Returns a zero, on which whatever uses those rows must depend.
    """
    token = jax.ShapeDtypeStruct((1,), jnp.int32)
    if implementation == "reference":

        def on_the_host() -> Array:
            return jax.pure_callback(_ask_from_callback, token, desk.handle, layer, moves)

        return lax.cond(moves[0, 0] >= 0, on_the_host, lambda: jnp.zeros(1, jnp.int32))[0]
    inputs = {"desk": desk, "layer": layer.reshape(1), "moves": moves}
    return simt.launch(
        _ask, "ask_for_experts", implementation, blocks=1, threads=_THREADS, inputs=inputs, outputs={"token": token}
    ).token[0]
