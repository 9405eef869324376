"""Holds XLA's allocator to the plan.

Its pool grows in doubling steps up to a share of the card, and no array spans two steps. Left alone it would take what
the driver needs, and could still have no room for the expert cache in one piece.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from strata_jax.errors import StrataError
from strata_jax.model.transfer import zeros_on
from strata_jax.placement import cuda
from strata_jax.placement.report import format_size
from strata_jax.placement.workspace import GPU_RUNTIME

logger = logging.getLogger(__name__)

SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_NEWER_SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_MIB = 1 << 20
_NOTICEABLE = 512 * _MIB


def pool_share(budget: int, total: int) -> float:
    """Of a card's `total` bytes, if the whole process may use `budget`."""
    return max(0.01, (budget - GPU_RUNTIME) / total)


def _budget(limits: Sequence[int] | None, ordinal: int, free: int) -> int:
    return min(free, limits[min(ordinal, len(limits) - 1)]) if limits else free


def cap_pool(limits: Sequence[int] | None) -> None:
    """It counts only before JAX first touches a device. XLA takes one share for all cards, so it is the largest."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if os.environ.keys() & {SHARE_VARIABLE, _NEWER_SHARE_VARIABLE} or jax.config.jax_platforms == "cpu":
        return
    shares = []
    with contextlib.suppress(StrataError):  # without a driver there is no pool
        for ordinal in range(cuda.device_count()):
            free, total = cuda.memory(ordinal)
            shares.append(pool_share(_budget(limits, ordinal, free), total))
    if shares:
        os.environ[SHARE_VARIABLE] = str(max(shares))


def worker_environment(budget: int, total: int) -> dict[str, str]:
    """This process's, for a worker that may use `budget` bytes of its card."""
    inherited = {name: value for name, value in os.environ.items() if name != _NEWER_SHARE_VARIABLE}
    return inherited | {SHARE_VARIABLE: str(pool_share(budget, total))}


def _pool_stats(device: Any) -> dict[str, int] | None:
    """None for a CPU, or an allocator that keeps no pool."""
    stats = device.memory_stats() or {}
    return stats if {"pool_bytes", "bytes_limit"} <= stats.keys() else None


def warn_of_another_cap(device: Any, limits: Sequence[int] | None, *, has_cache: bool) -> None:
    """If the pool's cap, which was fixed when JAX started, is not what this load would have chosen."""
    stats = _pool_stats(device)
    if not stats:
        return
    ordinal, allowed = device.local_hardware_id, stats["bytes_limit"] + GPU_RUNTIME
    free = cuda.memory(ordinal)[0] + stats["pool_bytes"]
    wanted = _budget(limits, ordinal, free)
    if min(allowed, free) > wanted + _NOTICEABLE:
        logger.warning("on %s, --vram-limit bounds the plan, but JAX may take %s", device, format_size(allowed))
    elif has_cache and wanted > allowed + _NOTICEABLE:
        logger.warning(
            "%s could give %s, but JAX started with a cap of %s. For more experts on it, load in a new process",
            device,
            format_size(wanted),
            format_size(allowed),
        )


@contextlib.contextmanager
def keeping_free(device: Any, size: int) -> Iterator[None]:
    """Leave a hole of `size` bytes below the arrays that are made within the block.

    Room above the last array is not safe: the allocator adds a remainder of less than 128 MiB to that array.
    """
    if not size or not _pool_stats(device):
        yield
        return
    placeholder = zeros_on(device, jax.ShapeDtypeStruct((size,), np.uint8)).block_until_ready()
    try:
        yield
    finally:
        placeholder.delete()


def claim(device: Any, size: int) -> None:
    """Have the pool grow in one step to where `size` bytes are free."""
    stats = _pool_stats(device)
    if not stats or stats["pool_bytes"] - stats["bytes_in_use"] >= size:
        return
    mebibytes = min(size, stats["bytes_limit"] - stats["pool_bytes"]) // _MIB - 1
    try:
        zeros_on(device, jax.ShapeDtypeStruct((max(0, mebibytes), _MIB // 4), np.uint32)).block_until_ready().delete()
    except jax.errors.JaxRuntimeError:
        logger.warning("%s has no %s in one piece, so the expert cache may not fit", device, format_size(size))
