"""Copies of whole experts between arrays of rows: host RAM, the pool, and a prompt's staging array."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache.copier import THREADS, THREADS_BESIDE, Copier, Place, copy_piece, pieces_of
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.simt import Implementation, Mapped, Stacked, memory_of
from pallas_kernels.weights.tiles import read_expert


def in_arena(handle: np.ndarray, row: np.ndarray | int, words: int) -> np.ndarray:
    """Inside a callback: the words of the expert that begins at that row."""
    return memory_of(handle).reshape(-1)[int(row) * ROW_WORDS :][:words]


def _read_arena(arena: Mapped, rows: Array, words: int) -> Array:
    """uint32[len(rows), words]. A row of -1 gives zeros."""

    def read(handle: np.ndarray, rows: np.ndarray) -> np.ndarray:
        experts = np.zeros((len(rows), words), np.uint32)
        for number in np.flatnonzero(np.asarray(rows) >= 0):
            experts[number] = in_arena(handle, np.asarray(rows)[number], words)
        return experts

    return jax.pure_callback(read, jax.ShapeDtypeStruct((len(rows), words), jnp.uint32), arena.handle, rows)


def _replace_in_arena(arena: Mapped, row: Array, expert: Array) -> Array:
    """Returns the words that were there."""

    def replace(handle: np.ndarray, row: np.ndarray, new: np.ndarray) -> np.ndarray:
        there = in_arena(handle, row, len(new))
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


def copy_reference(source: Array | Mapped, target: Stacked, moves: Array, words: int, *, swap: bool) -> Stacked:
    """`copy_experts` in XLA. A source that is `Mapped` can `swap`: it takes the experts that the target held."""
    parts = zip(target.parts, target.first_rows, strict=True)
    return Stacked(tuple(_reference(source, part, moves, words, first_row, swap) for part, first_row in parts))


@functools.partial(jax.jit, static_argnames=("words", "implementation"))
def copy_experts(
    source: Array | Mapped, target: Stacked, moves: Array, words: int, *, implementation: Implementation
) -> Stacked:
    """`moves` is int32[any, 2]: the first row of an expert of `words` in `source`, and in `target`, up to a -1."""
    if implementation == "reference":
        return copy_reference(source, target, moves, words, swap=False)
    blocks = pieces_of(words)  # so each copies one piece of every expert
    return simt.launch(
        lambda memory: Copier(memory.source, memory.target, memory.moves, blocks).copy(range(words)),
        "expert_fetch",
        implementation,
        blocks=blocks,
        threads=THREADS,
        inputs={"source": source, "moves": moves},
        state={"target": target},
    ).target


def copy_to_arena(source: Stacked, arena: Mapped, moves: Array, words: int, *, implementation: Implementation) -> Array:
    """As `copy_experts`. Returns a zero, on which something must depend, or XLA drops the copy."""
    if implementation == "reference":

        def write(handle: np.ndarray, row: np.ndarray, expert: np.ndarray, token: np.ndarray) -> np.ndarray:
            in_arena(handle, row, words)[:] = expert
            return np.asarray(token)

        def copy(number: Array, token: Array) -> Array:
            expert = read_expert(source, moves[number, 0], words)
            return jax.pure_callback(write, token, arena.handle, moves[number, 1], expert, token)

        return lax.fori_loop(0, (moves[:, 0] >= 0).sum(), copy, jnp.int32(0))

    def body(memory: SimpleNamespace) -> None:
        Copier(memory.source, memory.target, memory.moves, blocks=pieces_of(words)).copy(range(words))
        simt.store(memory.token, values=[jnp.int32(0)], mask=(simt.block_index() == 0) & (simt.thread_index() == 0))

    return simt.launch(
        body,
        "expert_write_back",
        implementation,
        blocks=pieces_of(words),
        threads=THREADS,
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
    pieces = len(sources) * pieces_of(words)
    blocks = THREADS_BESIDE // THREADS if pool is None else pieces

    def body(memory: SimpleNamespace) -> None:
        def copy_one(number: Array) -> Array:
            expert, piece = simt.divide(number, pieces_of(words))
            for source, row in zip((memory.pool, memory.host), simt.load(memory.sources, expert, words=2), strict=True):
                if source is not None:
                    origin, target = Place(source, row), Place(memory.out, expert)
                    simt.when(row >= 0)(functools.partial(copy_piece, piece, range(words), origin, target))
            return number + blocks

        lax.while_loop(lambda number: number < pieces, copy_one, simt.block_index())

    return simt.launch(
        body,
        "expert_stage",
        implementation,
        blocks=blocks,
        threads=THREADS,
        inputs={"host": host, "pool": pool, "sources": sources},
        state=None if into is None else {"out": into},
        outputs={"out": jax.ShapeDtypeStruct((len(sources), words), jnp.uint32)} if into is None else None,
    ).out
