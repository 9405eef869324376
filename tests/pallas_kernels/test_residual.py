import chex
import numpy as np
import pytest

from pallas_kernels.hyper import mix_streams
from pallas_kernels.ngram_gate import GateNorms, gate_ngram
from pallas_kernels.residual import Update, add_norm
from tests.pallas_kernels.support import BOTH, normal, random_matrix, relative_error, silu


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("streams", "width"), [(4, 2560), (1, 576), (1, 10240)])
def test_add_norm(streams, width, implementation):
    rng = np.random.default_rng(0)
    residual, gain = normal(rng, 8, streams, width), normal(rng, streams, width)
    shapes = (8, width), (8, 16), (8, 3, width), (8, 3), (2, 8, 16)
    dense, gate, routed, weights, inject = (normal(rng, *shape) for shape in shapes)
    update = Update(dense, gate, routed, np.abs(weights), inject)
    output = np.einsum("rj,rjw->rw", update.weights, routed) + sigmoid(gate[:, :1]) * dense
    want = residual + 0.3 * output[:, None] * 2 * sigmoid(inject.sum(0)[:, :streams, None] / streams)
    updated, normed = add_norm(residual, update, gain, 1e-6, 0.3, implementation=implementation)
    chex.assert_trees_all_close(updated, want, atol=1e-5)
    assert (
        relative_error(normed, (want / np.sqrt((want**2).mean(-1, keepdims=True) + 1e-6) * gain).reshape(8, -1)) < 5e-4
    )


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("size", "type_name"), [(16, "BF16"), (8, "Q8_0"), (72, "Q8_0")])
def test_mix_streams(size, type_name, implementation):
    rng = np.random.default_rng(1)
    shapes = (320, 1024), (1024, 320), (4, 1024)
    matrices, (down, up, inject) = zip(*(random_matrix(rng, type_name, *shape) for shape in shapes), strict=True)
    normed = 4 * normal(rng, size, 1024).astype(np.float16)
    mixed, injected = mix_streams(normed, *matrices, 4, implementation=implementation)
    want = (sigmoid(silu(normed @ down.T / 4) @ up.T) * normed).reshape(size, 4, -1).mean(1)
    assert relative_error(mixed, want) < 1e-3
    assert relative_error(np.asarray(injected).sum(0)[:, :4], normed @ inject.T) < 1e-3


@pytest.mark.parametrize("implementation", BOTH)
def test_the_ngram_gate(implementation):
    rng, streams, width = np.random.default_rng(2), 2, 1280
    residual, key, value = normal(rng, 8, streams, width), normal(rng, 8, streams, width), normal(rng, 8, width)
    key_gain, query_gain, conv_gain = gains = normal(rng, 3, streams, width)

    def normed(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    agreement = (normed(key) * key_gain * normed(residual) * query_gain).sum(-1, keepdims=True) / np.sqrt(width)
    gated = sigmoid(np.sign(agreement) * np.sqrt(np.abs(agreement))) * value[:, None]
    norms = GateNorms(*gains.reshape(3, -1))
    got = gate_ngram(residual, key.reshape(8, -1), value, norms, 1e-6, implementation=implementation)
    chex.assert_trees_all_close(got, (gated, (normed(gated) * conv_gain).reshape(8, -1)), atol=1e-4)
