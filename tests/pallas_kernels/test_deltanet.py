import chex
import jax
import numpy as np
import pytest

from pallas_kernels.deltanet import DeltaInputs, DeltaState, DeltaWeights, gated_delta
from tests.pallas_kernels.support import BOTH, normal, relative_error, rows_of, silu

KEY_HEADS, HEADS, DIM, TOKENS = 2, 4, 128, 60
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM
RNG = np.random.default_rng(0)
INPUTS = DeltaInputs(*(normal(RNG, TOKENS, width) for width in (CHANNELS, HEADS * DIM, HEADS, HEADS)))
WEIGHTS = DeltaWeights(normal(RNG, CHANNELS, 4), -np.abs(normal(RNG, HEADS)) / 8, normal(RNG, HEADS), normal(RNG, DIM))


def token_by_token(sigmoid_gate, grouped):
    padded = np.concatenate([np.zeros((3, CHANNELS)), INPUTS.qkv])
    memory, outputs = np.zeros((HEADS, DIM, DIM)), []
    for t in range(TOKENS):
        heads = silu((padded[t : t + 4].T * WEIGHTS.conv).sum(1)).reshape(-1, DIM)
        unit = heads / np.sqrt((heads**2).sum(1, keepdims=True) + 1e-6)
        for h in range(HEADS):
            key_head = h * KEY_HEADS // HEADS if grouped else h % KEY_HEADS
            query, key = unit[key_head] / np.sqrt(DIM), unit[KEY_HEADS + key_head]
            memory[h] *= np.exp(WEIGHTS.rate[h] * np.log1p(np.exp(INPUTS.alpha[t, h] + WEIGHTS.bias[h])))
            memory[h] += np.outer(key, (heads[2 * KEY_HEADS + h] - key @ memory[h]) / (1 + np.exp(-INPUTS.beta[t, h])))
            read = query @ memory[h]
            outputs.append(read / np.sqrt((read**2).mean() + 1e-6) * WEIGHTS.norm)
    return np.reshape(outputs, (TOKENS, -1)) * silu(INPUTS.gate) / (INPUTS.gate if sigmoid_gate else 1)


def run(passes, implementation, sigmoid_gate=True, grouped=False, first=0, **options):
    """Each pass is (rows offered, rows accepted); more than 8 make a chunk. Rejected rows hold other values."""
    empty = DeltaState.empty(2, CHANNELS, HEADS, DIM, DIM)
    state = DeltaState(*(np.asarray(each) + 7 for each in empty))  # an old request's
    outputs, start, settled = [], 0, 0
    for offered, accepted in passes:
        chunk = offered > 8
        size, row = (40, 0) if chunk else (16, first)
        inputs = DeltaInputs(*(normal(RNG, size, each.shape[1]) for each in INPUTS))
        for given, true in zip(inputs, INPUTS, strict=True):
            given[row : row + accepted] = true[start : start + accepted]
        rows = rows_of(size, (0, 0, 0, 0), (row, offered, start, settled), chunk=chunk)
        out, state = gated_delta(
            inputs, WEIGHTS, state, rows, 1e-6, sigmoid_gate, grouped=grouped, **options, implementation=implementation
        )
        outputs.append(np.asarray(out)[row : row + accepted])
        start, settled = start + accepted, start + accepted if chunk else start
    assert (np.asarray(state.memory)[0] == 7).all()
    return np.concatenate(outputs)


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("sigmoid_gate", "grouped"), [(True, False), (False, True)])
def test_windows_and_chunks_follow_the_recurrence(sigmoid_gate, grouped, implementation):
    got = run([(2, 2), (8, 5), (35, 35), (8, 8), (4, 1), (9, 9)], implementation, sigmoid_gate, grouped)
    assert relative_error(got, token_by_token(sigmoid_gate, grouped)) < 5e-4


@pytest.mark.parametrize("implementation", BOTH)
def test_rejected_rows_leave_no_trace(implementation):
    plain = run([(1, 1)] * 20, implementation)
    chex.assert_trees_all_equal(run([(8, 8), (8, 1), (3, 2), (1, 1), (8, 8)], implementation, first=5), plain)


@pytest.mark.slow
def test_a_cpu_gives_a_chunk_the_bits_of_windows():
    with jax.default_device(jax.devices("cpu")[0]):
        in_windows = run([(8, 8)] * 7 + [(4, 4)], "reference", for_cpu=True)
        in_chunks = run([(2, 2), (35, 35), (8, 5), (18, 18)], "reference", for_cpu=True)
    assert relative_error(in_chunks, token_by_token(True, False)) < 5e-4
    chex.assert_trees_all_equal(in_chunks, in_windows)
