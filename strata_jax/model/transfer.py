"""Putting large arrays on a device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def send(arrays: Any, device: Any) -> Any:
    """`jax.device_put`, waited for.

    With jax 0.11.2 on a shared GPU, a program can start before an input of some megabytes has arrived, and read stale
    bytes without any error. With six threads sending, that spoiled one 7 GB load in twenty.
    """
    return jax.block_until_ready(jax.device_put(arrays, device))


@functools.cache
def _filler(shapes: tuple[jax.ShapeDtypeStruct, ...], device: Any) -> Any:
    placed = None if device is None else jax.sharding.make_single_device_sharding(device)
    return jax.jit(lambda: [jnp.zeros(each.shape, each.dtype) for each in shapes], out_shardings=placed)


def zeros_on(device: Any, like: Any) -> Any:
    """Zeros with the shapes and types of a tree's leaves. `jnp.zeros(device=)` would build them on device 0 first."""
    if device is not None and device.platform == "cpu":  # its memory is the host's, so no program need be compiled
        return send(jax.tree.map(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), like), device)
    leaves, structure = jax.tree.flatten(like)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    return jax.tree.unflatten(structure, _filler(shapes, device)() if shapes else [])
