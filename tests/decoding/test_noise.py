import jax
import numpy as np
import pytest

from strata_jax.decoding.noise import gumbel


@pytest.mark.parametrize(
    ("key", "counter", "first_word"),  # Random123's known answers for Threefry-2x32 with 20 rounds
    [
        ((0, 0), (0, 0), 0x6B200159),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), 0x1CB996FC),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), 0xC4923A9C),
    ],
)
def test_the_noise_follows_from_threefrys_first_word(key, counter, first_word):
    position, token = np.array(counter, np.uint32).view(np.int32)[:, None]
    noise = jax.jit(gumbel)(np.array([key], np.uint32), position, token)
    uniform = ((first_word >> 9) + 0.5) / 2**23
    assert noise.item() == pytest.approx(-np.log(-np.log(uniform)), abs=1e-6)
