"""Lets a function that was replaced at run time take effect, although JAX remembers what it has traced."""

import inspect
import sys
from collections.abc import Iterator

import jax

_TRACED = ("pallas_kernels.", "strata_jax.model.", "strata_jax.decoding.")

_last_seen: dict[tuple[str, ...], object] = {}


def _functions() -> Iterator[tuple[tuple[str, ...], object]]:
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(_TRACED):
            continue
        for name, value in list(vars(module).items()):
            if callable(value):
                yield (module_name, name), value
            if inspect.isclass(value) and value.__module__ == module_name:
                yield from (((module_name, name, key), each) for key, each in vars(value).items() if callable(each))


def forget_traces_if_patched() -> None:
    """Clear JAX's caches if any function or method of the traced packages has changed since the last call."""
    present = dict(_functions())
    if any(present.get(key) is not function for key, function in _last_seen.items()):
        jax.clear_caches()
    _last_seen.clear()
    _last_seen.update(present)
