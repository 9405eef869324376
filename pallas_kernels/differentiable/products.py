"""Products with frozen quantised weights. The backward pass dequantises them again, a piece at a time."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.routing import Groups
from pallas_kernels.weights import PLAIN, TILE_ROWS, Experts, Layout, Matrix, unpack

_WEIGHTS_AT_ONCE = 1 << 26  # dequantised, 256 MiB
_EXPERT_WEIGHTS_AT_ONCE_ON_A_CPU = 1 << 20  # they are gathered before they are used, so they should stay in its cache


def _times_transpose(x: Array, data: Array, layout: Layout) -> Array:
    return jnp.einsum("rk,nk->rn", x, unpack(data, layout), precision=lax.Precision.HIGHEST)


@jax.jit
def product(x: Array, matrix: Matrix) -> Array:
    """`x @ matrix.T`: float32[rows, columns] to float32[rows, matrix rows]. A plain matrix gets a gradient too."""
    layout = matrix.layout
    if layout.type == PLAIN:
        return _times_transpose(x, matrix.data, layout)

    @jax.checkpoint
    def with_strips(x: Array, strips: Array) -> Array:
        x, strips = lax.optimization_barrier((x, strips))  # or XLA may dequantise long before x exists
        return _times_transpose(x, strips, layout)

    pieces = math.ceil(len(matrix.data) * TILE_ROWS * layout.columns / _WEIGHTS_AT_ONCE)
    if pieces == 1:
        return with_strips(x, matrix.data)[:, : layout.rows]
    by_piece = lax.map(functools.partial(with_strips, x), _in_pieces(matrix.data, pieces, padding=0))
    return by_piece.swapaxes(0, 1).reshape(len(x), -1)[:, : layout.rows]


def _in_pieces(whole: Array, pieces: int, *, padding: int) -> Array:
    """[n, m] to [pieces, ceil(n / pieces), m]."""
    padded = jnp.pad(whole, ((0, -len(whole) % pieces), (0, 0)), constant_values=padding)
    return padded.reshape(pieces, -1, whole.shape[1])


@functools.partial(jax.jit, static_argnames="used")
def apply_experts(x: Array, experts: Experts, groups: Groups, used: int) -> Array:
    """`down(silu(gate x) * up x)` for each pair of `groups`: float32[rows, width] to float32[rows, used, width]."""
    listed = groups.expert.reshape(-1, 1)
    expert_weights = sum(layout.rows * layout.columns for layout in experts.layouts)
    at_once = _EXPERT_WEIGHTS_AT_ONCE_ON_A_CPU if jax.default_backend() == "cpu" else _WEIGHTS_AT_ONCE
    pieces = min(len(listed), math.ceil(len(listed) * expert_weights / at_once))
    pairs = _in_pieces(groups.pairs.reshape(len(listed), -1), pieces, padding=-1)
    chosen = jnp.maximum(_in_pieces(listed, pieces, padding=-1)[..., 0], 0)

    def one_expert(inputs: Array, words: Array) -> Array:
        def times(inputs: Array, matrix: int) -> Array:
            layout, start = experts.layouts[matrix], experts.start(matrix)
            data = words[start : start + layout.words].reshape(layout.shape)
            return _times_transpose(inputs, data, layout)[:, : layout.rows]

        return times(jax.nn.silu(times(inputs, 0)) * times(inputs, 1), 2)

    @jax.checkpoint
    def one_piece(piece: tuple[Array, Array]) -> Array:
        inputs, numbers = piece
        return jax.vmap(one_expert)(inputs, experts.data[numbers])

    results = lax.map(one_piece, (x[jnp.maximum(pairs, 0) // used], chosen))
    routed = jnp.zeros((len(x) * used, x.shape[1]), jnp.float32)
    routed = routed.at[jnp.where(pairs < 0, len(routed), pairs)].add(results, mode="drop")
    return routed.reshape(len(x), used, -1)
