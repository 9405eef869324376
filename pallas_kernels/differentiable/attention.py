"""Causal attention over one whole sequence, dense or over chosen blocks."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import INDEX_BLOCK

_SCORES_AT_ONCE = 1 << 24  # so memory grows with the length, not with its square


@functools.partial(jax.jit, static_argnames="scale")
def causal_attention(queries: Array, keys: Array, values: Array, blocks: Array | None, *, scale: float) -> Array:
    """queries[length, heads, dim] over keys and values [length, kv heads, dim], to [length, heads, dim].

    `blocks` comes from `select_blocks`. Like any choice, it passes no gradient on.
    """
    length, heads, dim = queries.shape
    key_position = jnp.arange(length)

    @jax.checkpoint
    def one_row(row: tuple[Array, Array, Array | None]) -> Array:
        query, position, own_blocks = row
        visible = key_position <= position
        if own_blocks is not None:
            chosen = jnp.zeros(math.ceil(length / INDEX_BLOCK), bool).at[own_blocks].set(True, mode="drop")
            visible &= chosen[key_position // INDEX_BLOCK]
        grouped = query.reshape(keys.shape[1], -1, dim)
        scores = jnp.einsum("hgd,khd->hgk", grouped, keys, precision=lax.Precision.HIGHEST) * scale
        shares = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return jnp.einsum("hgk,khd->hgd", shares, values, precision=lax.Precision.HIGHEST).reshape(heads, dim)

    rows, rows_at_once = (queries, key_position, blocks), max(1, _SCORES_AT_ONCE // (heads * length))
    if length <= rows_at_once:
        return jax.vmap(one_row)(rows)
    return lax.map(one_row, rows, batch_size=rows_at_once)
