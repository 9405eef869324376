"""The pieces into which only full-size operands are cut, against plain formulas."""

import functools
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.differentiable import attention, full_attention, products
from pallas_kernels.routing import group_by_sorting
from pallas_kernels.weights import Experts, Matrix
from strata_jax.checkpoint import dequantize, quantize

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32) / 4


def quantised(rows, columns):
    raw = quantize(normal(rows, columns), "Q8_0")
    return Matrix.from_blocks(raw, "Q8_0"), dequantize(raw, "Q8_0")


def assert_same_with_gradients(function, formula, *operands):
    def both(function):
        result, pull_back = jax.vjp(function, *operands)
        return result, pull_back(jnp.sin(jnp.arange(result.size)).reshape(result.shape))

    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(
            lambda: (both(function), both(formula)), compiler_options={"xla_backend_optimization_level": 0}
        )
        chex.assert_trees_all_close(*compiled(), atol=1e-4, rtol=0)


def test_products_in_uneven_pieces(monkeypatch):
    monkeypatch.setattr(products, "_WEIGHTS_AT_ONCE", 2 * 16 * 64)
    matrix, values = quantised(70, 64)
    assert_same_with_gradients(lambda x: products.product(x, matrix), lambda x: x @ values.T, normal(3, 64))


def test_experts_in_uneven_pieces(monkeypatch):
    for limit in ("_WEIGHTS_AT_ONCE", "_EXPERT_WEIGHTS_AT_ONCE_ON_A_CPU"):
        monkeypatch.setattr(products, limit, 3 * 3 * 64 * 64)
    matrices, values = zip(*(quantised(64, 64) for _ in range(3 * 3)), strict=True)
    experts = Experts(np.stack([each.data for each in matrices]).reshape(3, -1), (matrices[0].layout,) * 3)
    picks = np.array([[0, 1], [2, 0], [1, 0], [0, 2], [1, 2]])
    gate, up, down = np.moveaxis(np.reshape(values, (3, 3, 64, 64))[picks], 2, 0)

    def formula(x):
        hidden = jax.nn.silu(jnp.einsum("rk,runk->run", x, gate)) * jnp.einsum("rk,runk->run", x, up)
        return jnp.einsum("ruk,runk->run", hidden, down)

    def grouped(x):
        return products.apply_experts(x, experts, group_by_sorting(picks, 3, 2), used=2)

    assert_same_with_gradients(grouped, formula, normal(5, 64))


def test_attention_some_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 4 * 4 * 11)
    assert_same_with_gradients(
        lambda *operands: attention.causal_attention(*operands, None, scale=2.0),
        lambda *operands: jax.nn.dot_product_attention(*operands, scale=2.0, is_causal=True),
        normal(11, 4, 8),
        normal(11, 2, 8),
        normal(11, 2, 8),
    )


def test_full_attention_in_pieces_ignores_padding(monkeypatch):
    monkeypatch.setattr(sys.modules[full_attention.__module__], "_SCORES_AT_ONCE", 2 * 44 * 16)
    live = np.arange(44) < 37

    def formula(queries, keys, values):
        scores = jnp.einsum("qhd,khd->hqk", queries, keys[:37], precision="highest") / 8**0.5
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values[:37], precision="highest")

    operands = (4 * normal(44, 2, 8) for _ in range(3))
    assert_same_with_gradients(functools.partial(full_attention, live=live), formula, *operands)
