"""Copies of whole experts between arrays of rows: host RAM, the pool, and a prompt's staging array."""

import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.simt import Implementation, Stacked
from pallas_kernels.weights.tiles import read_expert

_THREADS, _VECTORS = 256, 4
# Beside other work, a copy keeps just enough loads in flight to fill the link. More would hold up the others' loads.
_THREADS_BESIDE = 4096


def _pieces(words: int, threads: int = _THREADS) -> int:
    return math.ceil(words / (4 * threads * _VECTORS))


def _copy_piece(
    piece: Any,
    words: range,
    source: simt.Buffer,
    origin: Array,
    target: simt.Buffer,
    to: Array,
    threads: int = _THREADS,
) -> None:
    places = [words.start + 4 * ((piece * _VECTORS + i) * threads + simt.thread_index()) for i in range(_VECTORS)]
    held = [simt.load(source, origin, place, words=4, mask=place < words.stop, once=True) for place in places]
    for place, values in zip(places, held, strict=True):
        simt.store(target, to, place, values=values, mask=place < words.stop)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arrival:
    """Some words of each missed expert, on their way into the pool. The first blocks of another kernel copy them."""

    host: Any
    pool: Any
    moves: Any  # as for `copy_experts`, with -1 in all rows after the last
    words: range = field(metadata={"static": True})

    @staticmethod
    def blocks(warps: int) -> int:
        return math.ceil(_THREADS_BESIDE / (warps * simt.WARP))

    def copy(self, warps: int) -> None:
        """Inside the kernel."""
        pieces = _pieces(len(self.words), warps * simt.WARP)

        def located(number: Array) -> list[Array]:
            move = jnp.minimum(simt.divide(number, pieces)[0], self.moves.shape[0] - 1)
            return [number, *simt.load(self.moves, move, words=2)]

        def copy_one(carry: list[Array]) -> list[Array]:
            number, origin, to = carry
            following, piece = located(number + self.blocks(warps)), simt.divide(number, pieces)[1]
            _copy_piece(piece, self.words, self.host, origin, self.pool, to, warps * simt.WARP)
            return following

        lax.while_loop(lambda carry: carry[1] >= 0, copy_one, located(simt.block_index()))


def _reference(source: Array, target: Array, moves: Array, words: int, first_row: int) -> Array:
    """Only the moves that land in `target`, which is the rows from `first_row` on."""
    if target.size < words:  # it holds only smaller experts
        return target
    lands = (moves[:, 1] >= first_row) & (moves[:, 1] < first_row + len(target))
    own = moves[jnp.argsort(~lands, stable=True)]

    def copy(number: Array, target: Array) -> Array:
        expert = lax.bitcast_convert_type(read_expert(source, own[number, 0], words), target.dtype)
        rows = jnp.pad(expert, (0, -words % ROW_WORDS)).reshape(-1, ROW_WORDS)
        return lax.dynamic_update_slice(target, rows, (own[number, 1] - first_row, 0))

    return lax.fori_loop(0, lands.sum(), copy, target)


@functools.partial(jax.jit, static_argnames=("words", "implementation"))
def copy_experts(
    source: Array, target: Stacked, moves: Array, words: int, *, implementation: Implementation
) -> Stacked:
    """`moves` is int32[any, 2]: the first row of an expert of `words` in `source`, and in `target`, up to a -1."""
    if implementation == "reference":
        parts = zip(target.parts, target.first_rows, strict=True)
        return Stacked(tuple(_reference(source, part, moves, words, first_row) for part, first_row in parts))

    def body(memory: SimpleNamespace) -> None:
        def copy(carry: list[Array]) -> list[Array]:
            number, origin, to = carry
            _copy_piece(simt.block_index(), range(words), memory.source, origin, memory.target, to)
            return [number + 1, *simt.load(memory.moves, number + 1, words=2)]

        lax.while_loop(lambda carry: carry[1] >= 0, copy, [jnp.int32(0), *simt.load(memory.moves, words=2)])

    return simt.launch(
        body,
        "expert_fetch",
        implementation,
        blocks=_pieces(words),
        threads=_THREADS,
        inputs={"source": source, "moves": moves},
        state={"target": target},
    ).target


def gather_experts(
    pool: Stacked | None,
    host: Array | None,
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
        assert host is not None and into is None
        pool_rows, host_rows = sources.T
        cached = jax.vmap(lambda row: read_expert(pool, row, words))(pool_rows.clip(0))
        return jnp.where(pool_rows[:, None] >= 0, lax.bitcast_convert_type(cached, host.dtype), host[host_rows])
    pieces = len(sources) * _pieces(words)
    blocks = _THREADS_BESIDE // _THREADS if pool is None else pieces

    def body(memory: SimpleNamespace) -> None:
        def copy_one(number: Array) -> Array:
            expert, piece = simt.divide(number, _pieces(words))
            for source, row in zip((memory.pool, memory.host), simt.load(memory.sources, expert, words=2), strict=True):
                if source is not None:
                    copy = functools.partial(_copy_piece, piece, range(words), source, row, memory.out, expert)
                    simt.when(row >= 0)(copy)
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
