"""The sampler's Gumbel noise, from Threefry keyed by the seed, with the position and the token id as its counter."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

# Of Threefry-2x32 with 20 rounds (Salmon et al., 2011). The groups of four rounds take the rotations in turn.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_GROUPS = 5
_KEY_PARITY = np.uint32(0x1BD11BDA)


def _unrolled_threefry(first_key: Array, second_key: Array, left: Array, right: Array) -> Array:
    """The first word of `threefry2x32_p`. On a CPU that primitive is a loop over whole arrays, which cannot fuse."""
    keys = first_key, second_key, first_key ^ second_key ^ _KEY_PARITY
    left, right = left + first_key, right + second_key
    for group in range(_GROUPS):
        for rotation in _ROTATIONS[group % 2]:
            left += right
            right = (right << rotation | right >> 32 - rotation) ^ left
        left += keys[(group + 1) % 3]
        right += keys[(group + 2) % 3] + group + 1
    return left


def _from_bits(bits: Array) -> Array:
    return -jnp.log(-jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) * 2**-23))


def gumbel(seed: Array, position: Array, token: Array) -> Array:
    """float32[rows, tokens] from uint32[rows, 2], int32[rows] and int32[tokens]."""
    words = jnp.broadcast_arrays(
        seed[:, :1], seed[:, 1:], position[:, None].astype(jnp.uint32), token.astype(jnp.uint32)
    )
    return lax.platform_dependent(
        # Fused into an argmax, the noise would not be vectorised.
        cpu=lambda: lax.optimization_barrier(_from_bits(_unrolled_threefry(*words))),
        default=lambda: _from_bits(threefry2x32_p.bind(*words)[0]),
    )
