"""Notices code that was replaced at run time, which JAX's caches and the stored programs would otherwise outlive."""

import functools
import hashlib
import operator
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import jax

_TRACED = ("pallas_kernels.", "strata_jax.model.", "strata_jax.decoding.")
_OURS = ("pallas_kernels", "strata_jax")
# Each has a version in a stored program's key, or no say in a trace.
_KNOWN = {*_OURS, "jax", "jaxlib", "flax", "numpy", "ml_dtypes", "chex", *sys.stdlib_module_names} - {"unittest"}
_SOURCES = [path for package in _OURS for path in sorted((Path(__file__).parents[2] / package).rglob("*.py"))]

_last_seen: dict[tuple[str, ...], object] = {}


def _namespaces() -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Of the traced packages' modules, and of their classes."""
    traced = [name for name in list(sys.modules) if name.startswith(_TRACED)]
    traced.remove(__name__)  # its paths and times would make the same code differ in another install
    for module_name in sorted(traced):
        yield (module_name,), (module_globals := vars(sys.modules[module_name]).copy())
        for name, value in module_globals.items():
            if isinstance(value, type) and value.__module__ == module_name:
                yield (module_name, name), vars(value).copy()


def _globals() -> Iterator[tuple[tuple[str, ...], object]]:
    return (((*path, name), value) for path, namespace in _namespaces() for name, value in namespace.items())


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


def _time_of_change(path: Path) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except FileNotFoundError:
        return None


def _times_of_change() -> list[int | None]:
    return list(map(_time_of_change, _SOURCES))


_AS_IMPORTED = _times_of_change()


@functools.cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in _SOURCES)).digest()


class _Described(NamedTuple):
    """A namespace's digest, which holds while it has these very values."""

    namespace: dict[str, Any]
    digest: bytes | None  # None if a function is somebody else's

    @classmethod
    def of(cls, path: tuple[str, ...], namespace: dict[str, Any]) -> "_Described":
        digest = hashlib.sha256(repr(path).encode())
        for name, value in namespace.items():
            if callable(value) or isinstance(value, property | classmethod):
                if not is_known(value):
                    return cls(namespace, None)
                digest.update(repr((name, getattr(value, "__qualname__", None))).encode())
            elif isinstance(value, int | float | str | tuple | list) and not name.startswith("__"):
                digest.update(repr((name, value)).encode())
        return cls(namespace, digest.digest())

    def holds_for(self, namespace: dict[str, Any]) -> bool:
        values = namespace.values()
        is_same = list(namespace) == list(self.namespace) and all(map(operator.is_, values, self.namespace.values()))
        return is_same and list not in map(type, values)  # a list may have changed in place


_described: dict[tuple[str, ...], _Described] = {}  # every program asks, and describing them all takes 15 ms


def code_digest() -> str | None:
    """Of our code as it runs now. None if a file has changed since its import, or a function is somebody else's."""
    if _times_of_change() != _AS_IMPORTED:
        return None
    digest = hashlib.sha256(_source_digest())
    for path, namespace in _namespaces():
        if not (path in _described and _described[path].holds_for(namespace)):
            _described[path] = _Described.of(path, namespace)
        if (part := _described[path].digest) is None:
            return None
        digest.update(part)
    return digest.hexdigest()
