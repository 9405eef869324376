"""Notices code that was replaced at run time, which JAX's caches and the stored programs would otherwise outlive."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import jax

_TRACED = ("pallas_kernels.", "strata_jax.model.", "strata_jax.decoding.")
_OURS = ("pallas_kernels", "strata_jax")
# Each has a version in a stored program's key, or no say in a trace.
_KNOWN = {*_OURS, "jax", "jaxlib", "flax", "numpy", "ml_dtypes", "chex", *sys.stdlib_module_names} - {"unittest"}
_SOURCES = [path for package in _OURS for path in sorted((Path(__file__).parents[2] / package).rglob("*.py"))]

_last_seen: dict[tuple[str, ...], object] = {}


def _globals() -> Iterator[tuple[tuple[str, ...], object]]:
    """Of the traced packages, with the attributes of their classes."""
    traced = {name: module for name, module in sys.modules.copy().items() if name.startswith(_TRACED)}
    del traced[__name__]  # its paths and times would make the same code differ in another install
    for module_name, module in sorted(traced.items()):
        for name, value in list(vars(module).items()):
            yield (module_name, name), value
            if inspect.isclass(value) and value.__module__ == module_name:
                yield from (((module_name, name, key), each) for key, each in vars(value).items())


def forget_traces_if_patched() -> None:
    """Clear JAX's caches if any function or method of the traced packages has changed since the last call."""
    present = {key: value for key, value in _globals() if callable(value)}
    if any(present.get(key) is not function for key, function in _last_seen.items()):
        jax.clear_caches()
    _last_seen.clear()
    _last_seen.update(present)


def is_known(code: Any) -> bool:
    """Whether a callable is ours or a library's, with all that it wraps. Its name could be a copy, and is not asked."""
    if isinstance(code, FunctionType):
        module = code.__globals__.get("__name__", "")
    else:
        module = (code if isinstance(code, type) else type(code)).__module__
    if not (module.partition(".")[0] in _KNOWN or module.startswith("namedtuple_")):
        return False
    if isinstance(code, property):
        return is_known(code.fget)
    inner = code.func if isinstance(code, functools.partial) else getattr(code, "__wrapped__", None)
    return inner is None or isinstance(code, type) or is_known(inner)


def _times_of_change() -> list[int | None]:
    return [path.stat().st_mtime_ns if path.exists() else None for path in _SOURCES]


_AS_IMPORTED = _times_of_change()


@functools.cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in _SOURCES)).digest()


def code_digest() -> str | None:
    """Of our code as it runs now. None if a file has changed since its import, or a function is somebody else's."""
    if _times_of_change() != _AS_IMPORTED:
        return None
    digest = hashlib.sha256(_source_digest())
    for key, value in _globals():
        if callable(value) or isinstance(value, property | classmethod):
            if not is_known(value):
                return None
            digest.update(repr((key, getattr(value, "__qualname__", None))).encode())
        elif isinstance(value, int | float | str | tuple | list) and not key[-1].startswith("__"):
            digest.update(repr((key, value)).encode())
    return digest.hexdigest()
