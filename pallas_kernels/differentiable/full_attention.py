"""Attention in which every row sees every other, as the patches of a picture do."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

_SCORES_AT_ONCE = 1 << 25  # so memory grows with the length, not with its square


@jax.jit
def full_attention(queries: Array, keys: Array, values: Array, *, live: Array) -> Array:
    """All three and the result are [length, heads, dim]. Keys that are not `live`, bool[length], are not seen.

    Both products take operands of the inputs' type. Their sums, the softmax and the result are float32.
    """
    length, heads, dim = queries.shape
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    keys, values = keys.swapaxes(0, 1), values.swapaxes(0, 1)
    # Columns of ones sum the weights within the product, which saves a pass over the scores. Eight keep rows aligned.
    values = jnp.pad(values, ((0, 0), (0, 0), (0, 8)), constant_values=1)

    @jax.checkpoint
    def one_piece(queries: Array) -> Array:
        scores = jnp.where(live, product("qhd,hkd->hqk", queries, keys) * dim**-0.5, -jnp.inf)
        # Divided last, or the shares of thousands of keys would be below float16's normal numbers.
        weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
        weighted = product("hqk,hkd->hqd", weights.astype(values.dtype), values)
        return (weighted[..., :dim] / weighted[..., dim, None]).swapaxes(0, 1)

    rows_at_once = max(8, _SCORES_AT_ONCE // (heads * length) // 8 * 8)
    if length <= rows_at_once:
        return one_piece(queries)
    padded = jnp.pad(queries, ((0, -length % rows_at_once), (0, 0), (0, 0)))
    return lax.map(one_piece, padded.reshape(-1, rows_at_once, heads, dim)).reshape(-1, heads, dim)[:length]
