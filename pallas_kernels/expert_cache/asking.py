"""How a running program asks the host at the `Desk` to read experts from disk, and waits until it has.

A prompt's reads go straight to their slots in the arena. A step's arrive in the *landing*, in the order of the list.
"""

import functools
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.desk import ANSWERED, ASKED, CLOSED, Desk, next_request
from pallas_kernels.expert_cache.copies import in_arena
from pallas_kernels.expert_cache.ram_level import Arena
from pallas_kernels.simt import Implementation, memory_of

PATIENCE_SECONDS = 120  # the host gives up on a disk much sooner; this is for a host that has stopped
_THREADS = 128
_POLL_SECONDS = 1e-4


class Awaited(NamedTuple):
    """A step's request, and the list of copies that depends on it. The counts are int32[1]."""

    desk: Any
    landing: Any
    ready: Any  # how many of the copies need no read. They come first.
    late: Any  # how many do
    has_arrived: Any  # 0 until `wait` sets it. None in the kernels after the one that waits.


def post(desk: simt.Buffer, layer: Array, moves: simt.Buffer, threads: int, *, of_step: bool) -> None:
    """By all threads of a kernel's one block. `moves` has each expert's number and row, and then -1."""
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
            number = next_request(simt.load_one(desk, 0, ASKED), of_step=of_step)
            simt.fence()  # the list must be there before the counter says so
            simt.store(desk, 0, ASKED, values=[number], mask=thread == 0)


def _poll(desk: simt.Buffer) -> None:
    """By one warp."""
    began = simt.milliseconds()

    def look(_: object = None) -> list[Array]:
        return simt.load(desk, 0, words=4, acquire=True)

    def is_unanswered(counters: list[Array]) -> Array:
        return (counters[ANSWERED] != counters[ASKED]) & (counters[CLOSED] == 0)

    def keeps_waiting(counters: list[Array]) -> Array:
        has_time = simt.milliseconds() - began < 1000 * PATIENCE_SECONDS
        return simt.shuffle(jnp.where(is_unanswered(counters) & has_time, 1, 0), 0) == 1

    counters = lax.while_loop(keeps_waiting, look, look())
    simt.store(desk, 0, CLOSED, values=[jnp.int32(1)], mask=(simt.thread_index() == 0) & is_unanswered(counters))


def wait(awaited: Awaited) -> None:
    """For the answer, by the first blocks of a kernel.

    Reads of one word in RAM go one after another, at over a microsecond each. So one warp looks, and tells the others.
    """

    @simt.when((simt.block_index() == 0) & (simt.thread_index() < simt.WARP))
    def _() -> None:
        _poll(awaited.desk)
        simt.fence()
        simt.store(awaited.has_arrived, values=[jnp.int32(1)], mask=simt.thread_index() == 0, volatile=True)

    def look(_: object = None) -> Array:
        return simt.shuffle(simt.load(awaited.has_arrived, words=1, acquire=True)[0], 0)

    lax.while_loop(lambda has_arrived: has_arrived == 0, look, look())


def _ask_from_callback(arena: Arena, layer: np.ndarray, moves: np.ndarray, *, of_step: bool) -> np.ndarray:
    memory, moves = memory_of(arena.desk.handle), np.asarray(moves)
    desk, deadline = Desk(memory.data), time.monotonic() + PATIENCE_SECONDS
    memory[1 : 1 + len(moves), 0], memory[1 : 1 + len(moves), 1:3] = layer, moves
    memory[:1, ASKED] = next_request(memory[:1, ASKED], of_step=of_step)  # as an array, it wraps
    while desk.waiting is not None and not desk.is_closed:
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > deadline:
            desk.close()
    if of_step:
        words = arena.shape[1]
        for landed, read in zip(memory_of(arena.landing.handle), desk.listed(), strict=False):
            in_arena(arena.memory.handle, read.row, words)[:] = landed[:words]
    return np.zeros(1, np.int32)


def ask_reference(arena: Arena, layer: Array, moves: Array, *, of_step: bool) -> Array:
    """As `ask`, but it also waits. It moves a step's experts on to their slots in the arena, which kernels skip."""
    callback, token = functools.partial(_ask_from_callback, of_step=of_step), jnp.zeros(1, jnp.int32)
    return lax.cond(moves[0, 0] >= 0, lambda: jax.pure_callback(callback, token, arena, layer, moves), lambda: token)[0]


def ask(arena: Arena, layer: Array, moves: Array, *, implementation: Implementation) -> Array:
    """For a prompt: have the host begin to read these experts of a layer. `moves` is as for `post`.

    Returns a zero, on which the array that is given to `wait_after` must depend.
    """
    if implementation == "reference":
        return ask_reference(arena, layer, moves, of_step=False)

    def body(memory: SimpleNamespace) -> None:
        simt.store(memory.token, values=[jnp.int32(0)], mask=simt.thread_index() == 0)
        post(memory.desk, simt.load_one(memory.layer), memory.moves, _THREADS, of_step=False)

    return simt.launch(
        body,
        "ask_for_experts",
        implementation,
        blocks=1,
        threads=_THREADS,
        inputs={"desk": arena.desk, "layer": layer.reshape(1), "moves": moves},
        outputs={"token": jax.ShapeDtypeStruct((1,), jnp.int32)},
    ).token[0]


def wait_after(arena: Arena, array: Array, *, implementation: Implementation) -> Array:
    """Once `array` is there, wait until the host has read what `ask` asked for.

    Returns a zero, on which whatever uses those rows must depend.
    """

    def body(memory: SimpleNamespace) -> None:
        simt.when(simt.thread_index() < simt.WARP)(lambda: _poll(memory.desk))
        zero = simt.load_one(memory.array).astype(jnp.int32) & 0  # an input that is not read orders nothing
        simt.store(memory.token, values=[zero], mask=simt.thread_index() == 0)

    return simt.launch(
        body,
        "wait_for_experts",
        implementation,
        blocks=1,
        threads=_THREADS,
        inputs={"desk": arena.desk, "array": array},
        outputs={"token": jax.ShapeDtypeStruct((1,), jnp.int32)},
    ).token[0]
