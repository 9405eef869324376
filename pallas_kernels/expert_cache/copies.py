"""Copies of whole experts between arrays of rows: host RAM, the pool, and a prompt's staging array."""

import functools
import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.simt import Implementation, Stacked
from pallas_kernels.weights.tiles import read_expert

_THREADS, _VECTORS = 256, 4


def _pieces(words: int) -> int:
    return math.ceil(words / (4 * _THREADS * _VECTORS))


def _copy_piece(piece: Any, words: int, source: simt.Buffer, origin: Array, target: simt.Buffer, to: Array) -> None:
    places = [4 * ((piece * _VECTORS + i) * _THREADS + simt.thread_index()) for i in range(_VECTORS)]
    held = [simt.load(source, origin, place, words=4, mask=place < words, once=True) for place in places]
    for place, values in zip(places, held, strict=True):
        simt.store(target, to, place, values=values, mask=place < words)


def _reference(source: Array, target: Array, moves: Array, words: int, first_row: int = 0) -> Array:
    """Only the moves that land in `target`, which is the rows from `first_row` on."""
    lands = (moves[:, 1] >= first_row) & (moves[:, 1] < first_row + len(target))
    own = moves[jnp.argsort(~lands, stable=True)]

    def copy(number: Array, target: Array) -> Array:
        rows = read_expert(source, own[number, 0], words).reshape(-1, min(words, target.shape[1]))
        return lax.dynamic_update_slice(target, rows, (own[number, 1] - first_row, 0))

    return lax.fori_loop(0, lands.sum(), copy, target)


@functools.partial(jax.jit, static_argnames=("words", "implementation"))
def copy_experts(source: Array, target: Any, moves: Array, words: int, *, implementation: Implementation) -> Any:
    """`moves` is int32[any, 2]: the first row of an expert of `words` in `source`, and in `target`, up to a -1."""
    if implementation == "reference":
        if not isinstance(target, Stacked):
            return _reference(source, target, moves, words)
        return Stacked(
            first=_reference(source, target.first, moves, words),
            second=_reference(source, target.second, moves, words, first_row=len(target.first)),
        )

    def body(memory: SimpleNamespace) -> None:
        def copy(carry: list[Array]) -> list[Array]:
            number, origin, to = carry
            _copy_piece(simt.block_index(), words, memory.source, origin, memory.target, to)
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
    pool: Any, pool_rows: Array, host: Array, host_rows: Array, *, implementation: Implementation
) -> Array:
    """A new array with a row for each expert: from the pool if it has a row there, else from `host`, else undefined."""
    count, words = len(pool_rows), host.shape[1]
    if implementation == "reference":
        cached = jax.vmap(lambda row: read_expert(pool, row, words))(pool_rows.clip(0))
        return jnp.where(pool_rows[:, None] >= 0, cached, host[host_rows])

    def body(memory: SimpleNamespace) -> None:
        expert, piece = simt.divide(simt.block_index(), _pieces(words))
        in_pool, in_host = simt.load(memory.rows, expert, words=2)
        simt.when(in_pool >= 0)(lambda: _copy_piece(piece, words, memory.pool, in_pool, memory.out, expert))
        simt.when(in_host >= 0)(lambda: _copy_piece(piece, words, memory.host, in_host, memory.out, expert))

    return simt.launch(
        body,
        "expert_stage",
        implementation,
        blocks=count * _pieces(words),
        threads=_THREADS,
        inputs={"host": host, "pool": pool, "rows": jnp.stack([pool_rows, jnp.where(pool_rows < 0, host_rows, -1)], 1)},
        outputs={"out": jax.ShapeDtypeStruct((count, words), host.dtype)},
    ).out
