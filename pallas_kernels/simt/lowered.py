"""Keeps lowered kernels on disk, beside JAX's compiled programs.

JAX finds a compiled program by its lowered text, so even with a full cache every start would lower every kernel, which
is most of its time. A kernel is found here by the instructions that its body traces to, so any edit makes a new one.
"""

import hashlib
import logging
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax import Array, export
from jax.extend import core

logger = logging.getLogger(__name__)

_EMITTER = b"".join(
    Path(__file__).with_name(name).read_bytes() for name in ("tracing.py", "ptx.py", "launching.py", "lowered.py")
)
_CHECKSUM_BYTES = 32
_DIGESTS = weakref.WeakKeyDictionary[Any, bytes]()


def _spelled(jaxpr: Any) -> Iterator[Any]:
    """All that `print(jaxpr)` would show, in a fraction of its time."""
    names = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atoms(listed: Sequence[Any]) -> list[Any]:
        return [(each.aval, str(each.val)) if isinstance(each, core.Literal) else names[each] for each in listed]

    yield [each.aval for each in names], jaxpr.consts
    for equation in jaxpr.eqns:
        yield equation.primitive.name, atoms(equation.invars)
        for name, value in equation.params.items():
            for part in value if name == "branches" else [value]:
                yield name, _digest(part) if hasattr(part, "eqns") else part
        for variable in equation.outvars:
            names[variable] = len(names)
    yield atoms(jaxpr.outvars)


def _digest(jaxpr: Any) -> bytes:
    """Kernels call the same inner jaxprs over and over."""
    if jaxpr not in _DIGESTS:
        _DIGESTS[jaxpr] = hashlib.sha256(repr(list(_spelled(jaxpr))).encode()).digest()
    return _DIGESTS[jaxpr]


def folder(name: str) -> Path | None:
    chosen = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    return Path(chosen, name) if chosen and "://" not in chosen else None


def read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(data[_CHECKSUM_BYTES:]).digest() != data[:_CHECKSUM_BYTES]:
        logger.warning("%s is damaged; lowering it again", path)
        return None
    return data[_CHECKSUM_BYTES:]


def write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
            file.close()
            Path(file.name).replace(path)
    except OSError as error:
        logger.warning("cannot keep what was lowered in %s: %s", path.parent, error.strerror)


def call(kernel: Callable[..., list[Array]], arrays: Sequence[Array], settings: Any, jaxpr: Any) -> list[Array]:
    """`kernel(*arrays)`. It must follow from `settings` and from its body's `jaxpr`."""
    kernels = folder("kernels")
    if kernels is None:
        return kernel(*arrays)
    runtime = jax.__version__, jaxlib.__version__, jax.devices()[0].device_kind
    path = kernels / hashlib.sha256(_EMITTER + repr((runtime, settings, _digest(jaxpr))).encode()).hexdigest()
    data = read(path)
    if data is None:
        shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]
        data = bytes(export.export(jax.jit(kernel), platforms=["cuda"])(*shapes).serialize())
        write(path, data)
    return export.deserialize(bytearray(data)).call(*arrays)  # also when new, so that the next start's text is the same
