"""Copies of whole experts between arrays of rows: host RAM, the pool, and a prompt's staging array."""

import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache import asking
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.simt import Implementation, Mapped, Stacked, memory_of
from pallas_kernels.weights.tiles import read_expert

_THREADS, _VECTORS = 256, 4
# Beside other work, a copy keeps just enough loads in flight to fill the link. More would hold up the others' loads.
_THREADS_BESIDE = 4096


def _pieces(words: int, threads: int = _THREADS) -> int:
    return math.ceil(words / (4 * threads * _VECTORS))


class _Place(NamedTuple):
    """Where an expert begins."""

    buffer: simt.Buffer
    row: Array


def _copy_piece(
    piece: Any, words: range, source: _Place, target: _Place, threads: int = _THREADS, evicted: _Place | None = None
) -> None:
    """What the target held goes to `evicted`, if that is given."""
    places = [words.start + 4 * ((piece * _VECTORS + i) * threads + simt.thread_index()) for i in range(_VECTORS)]

    def load(where: _Place) -> list[list[Array]]:
        return [simt.load(*where, place, words=4, mask=place < words.stop, once=True) for place in places]

    def store(where: _Place, held: list[list[Array]]) -> None:
        for place, values in zip(places, held, strict=True):
            simt.store(*where, place, values=values, mask=place < words.stop)

    arriving = load(source)
    leaving = load(target) if evicted else []
    store(target, arriving)
    if evicted:
        store(evicted, leaving)


class _Turn(NamedTuple):
    """A block's next piece."""

    number: Array  # among the pieces of all moves
    source_row: Array  # -1 after the last
    target_row: Array


def _copy_listed(
    source: simt.Buffer,
    target: simt.Buffer,
    moves: simt.Buffer,
    words: range,
    *,
    blocks: int,
    threads: int = _THREADS,
    swap: bool = False,
    awaited: asking.Awaited | None = None,
) -> None:
    """Inside a kernel, whose first so many `blocks` take the experts' pieces in turn."""
    pieces = _pieces(len(words), threads)
    ready = simt.load_one(awaited.ready) if awaited else 0

    def turn_at(number: Array) -> _Turn:
        move = jnp.minimum(simt.divide(number, pieces)[0], moves.shape[0] - 1)
        return _Turn(number, *simt.load(moves, move, words=2))

    def copy(turn: _Turn, landing: simt.Buffer | None = None) -> _Turn:
        following, (move, piece) = turn_at(turn.number + blocks), simt.divide(turn.number, pieces)
        slot = _Place(source, turn.source_row)
        origin = slot if landing is None else _Place(landing, move - ready)
        _copy_piece(piece, words, origin, _Place(target, turn.target_row), threads, slot if swap else None)
        return following

    def exists(turn: _Turn) -> Array:
        return turn.source_row >= 0

    if not awaited:
        lax.while_loop(exists, copy, turn_at(simt.block_index()))
        return
    first_late = lax.while_loop(lambda turn: turn.number < ready * pieces, copy, turn_at(simt.block_index()))

    @simt.when(exists(first_late))
    def _() -> None:
        asking.wait(awaited.desk)
        lax.while_loop(exists, functools.partial(copy, landing=awaited.landing), first_late)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arrival:
    """Some words of each missed expert, on their way into the pool. The first blocks of another kernel copy them."""

    host: Any
    pool: Any
    moves: Any  # as for `copy_experts`, with -1 in all rows after the last
    words: range = field(metadata={"static": True})
    swap: bool = field(default=False, metadata={"static": True})  # the evicted experts take these ones' slots in RAM
    awaited: asking.Awaited | None = None

    @staticmethod
    def blocks(warps: int) -> int:
        return math.ceil(_THREADS_BESIDE / (warps * simt.WARP))

    def copy(self, warps: int) -> None:
        """Inside the kernel."""
        _copy_listed(
            self.host,
            self.pool,
            self.moves,
            self.words,
            blocks=self.blocks(warps),
            threads=warps * simt.WARP,
            swap=self.swap,
            awaited=self.awaited,
        )


def _in_arena(handle: np.ndarray, row: np.ndarray, words: int) -> np.ndarray:
    return memory_of(handle).reshape(-1)[int(row) * ROW_WORDS :][:words]


def _read_arena(arena: Mapped, rows: Array, words: int) -> Array:
    """uint32[len(rows), words]. A row of -1 gives zeros."""

    def read(handle: np.ndarray, rows: np.ndarray) -> np.ndarray:
        experts = np.zeros((len(rows), words), np.uint32)
        for number in np.flatnonzero(np.asarray(rows) >= 0):
            experts[number] = _in_arena(handle, np.asarray(rows)[number], words)
        return experts

    return jax.pure_callback(read, jax.ShapeDtypeStruct((len(rows), words), jnp.uint32), arena.handle, rows)


def _replace_in_arena(arena: Mapped, row: Array, expert: Array) -> Array:
    """Returns the words that were there."""

    def replace(handle: np.ndarray, row: np.ndarray, new: np.ndarray) -> np.ndarray:
        there = _in_arena(handle, row, len(new))
        old, there[:] = there.copy(), new
        return old

    return jax.pure_callback(replace, jax.ShapeDtypeStruct(expert.shape, expert.dtype), arena.handle, row, expert)


def _reference(source: Array | Mapped, target: Array, moves: Array, words: int, first_row: int, swap: bool) -> Array:
    """Only the moves that land in `target`, which is the rows from `first_row` on."""
    if target.size < words:  # it holds only smaller experts
        return target
    lands = (moves[:, 1] >= first_row) & (moves[:, 1] < first_row + len(target))
    own = moves[jnp.argsort(~lands, stable=True)]

    def copy(number: Array, target: Array) -> Array:
        origin, to = own[number, 0], own[number, 1] - first_row
        if not isinstance(source, Mapped):
            expert = lax.bitcast_convert_type(read_expert(source, origin, words), target.dtype)
        elif swap:
            expert = _replace_in_arena(source, origin, read_expert(target, to, words))
        else:
            expert = _read_arena(source, origin[None], words)[0]
        rows = jnp.pad(expert, (0, -words % ROW_WORDS)).reshape(-1, ROW_WORDS)
        return lax.dynamic_update_slice(target, rows, (to, 0))

    return lax.fori_loop(0, lands.sum(), copy, target)


@functools.partial(jax.jit, static_argnames=("words", "swap", "implementation"))
def copy_experts(
    source: Array | Mapped,
    target: Stacked,
    moves: Array,
    words: int,
    *,
    swap: bool = False,
    awaited: asking.Awaited | None = None,
    implementation: Implementation,
) -> Stacked:
    """`moves` is int32[any, 2]: the first row of an expert of `words` in `source`, and in `target`, up to a -1.

    A source that is `Mapped` can `swap`: it takes the experts that the target held.
    """
    if implementation == "reference":
        parts = zip(target.parts, target.first_rows, strict=True)
        return Stacked(tuple(_reference(source, part, moves, words, first_row, swap) for part, first_row in parts))
    blocks = _pieces(words)  # so each copies one piece of every expert

    def body(memory: SimpleNamespace) -> None:
        rows = memory.source, memory.target, memory.moves
        _copy_listed(*rows, range(words), blocks=blocks, swap=swap, awaited=memory.awaited)

    return simt.launch(
        body,
        "expert_fetch",
        implementation,
        blocks=blocks,
        threads=_THREADS,
        inputs={"source": source, "moves": moves, "awaited": awaited},
        state={"target": target},
    ).target


def copy_to_arena(source: Stacked, arena: Mapped, moves: Array, words: int, *, implementation: Implementation) -> Array:
    """As `copy_experts`. Returns a zero, on which something must depend, or XLA drops the copy."""
    if implementation == "reference":

        def write(handle: np.ndarray, row: np.ndarray, expert: np.ndarray, token: np.ndarray) -> np.ndarray:
            _in_arena(handle, row, words)[:] = expert
            return np.asarray(token)

        def copy(number: Array, token: Array) -> Array:
            expert = read_expert(source, moves[number, 0], words)
            return jax.pure_callback(write, token, arena.handle, moves[number, 1], expert, token)

        return lax.fori_loop(0, (moves[:, 0] >= 0).sum(), copy, jnp.int32(0))

    def body(memory: SimpleNamespace) -> None:
        _copy_listed(memory.source, memory.target, memory.moves, range(words), blocks=_pieces(words))
        simt.store(memory.token, values=[jnp.int32(0)], mask=(simt.block_index() == 0) & (simt.thread_index() == 0))

    return simt.launch(
        body,
        "expert_write_back",
        implementation,
        blocks=_pieces(words),
        threads=_THREADS,
        inputs={"source": source, "target": arena, "moves": moves},
        outputs={"token": jax.ShapeDtypeStruct((1,), jnp.int32)},
    ).token[0]


def gather_experts(
    pool: Stacked | None,
    host: Array | Mapped | None,
    sources: Array,
    words: int,
    into: Array | None = None,
    *,
    implementation: Implementation,
) -> Array:
    """An array with a row for each expert. `sources` has its row in `pool` or in `host`; with neither it is undefined.

    The kernel can also fill the array `into` from one of the two. From `host` alone it then takes so few blocks that
    other kernels can run meanwhile.
    """
    if implementation == "reference":
        assert isinstance(host, Mapped) and into is None  # XLA reads other host memory in place
        pool_rows, host_rows = sources.T
        cached = jax.vmap(lambda row: read_expert(pool, row, words))(pool_rows.clip(0))
        return jnp.where(pool_rows[:, None] >= 0, cached, _read_arena(host, host_rows, words))
    pieces = len(sources) * _pieces(words)
    blocks = _THREADS_BESIDE // _THREADS if pool is None else pieces

    def body(memory: SimpleNamespace) -> None:
        def copy_one(number: Array) -> Array:
            expert, piece = simt.divide(number, _pieces(words))
            for source, row in zip((memory.pool, memory.host), simt.load(memory.sources, expert, words=2), strict=True):
                if source is not None:
                    origin, target = _Place(source, row), _Place(memory.out, expert)
                    simt.when(row >= 0)(functools.partial(_copy_piece, piece, range(words), origin, target))
            return number + blocks

        lax.while_loop(lambda number: number < pieces, copy_one, simt.block_index())

    return simt.launch(
        body,
        "expert_stage",
        implementation,
        blocks=blocks,
        threads=_THREADS,
        inputs={"host": host, "pool": pool, "sources": sources},
        state=None if into is None else {"out": into},
        outputs={"out": jax.ShapeDtypeStruct((len(sources), words), jnp.uint32)} if into is None else None,
    ).out
