"""Large copies from the host to a device."""

from typing import Any

import jax


def send(arrays: Any, device: Any) -> Any:
    """`jax.device_put`, waited for.

    With jax 0.11.2 on a shared GPU, a program can start before an input of some megabytes has arrived, and read stale
    bytes without any error. With six threads sending, that spoiled one 7 GB load in twenty.
    """
    return jax.block_until_ready(jax.device_put(arrays, device))
