"""Keeps lowered programs on disk, so that a start with a full cache need not trace the model again.

JAX finds a compiled program by its lowered text, and making that text is most of such a start. Here the text is found
by all that it follows from: our code, JAX's version and settings, the kind of device, and the arguments' structure,
shapes and static values. Whatever holds other people's code, such as a hook, is traced as usual.
"""

import dataclasses
import functools
import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array, export
from jax.tree_util import PyTreeDef

from pallas_kernels import simt
from pallas_kernels.invariance import invariant
from pallas_kernels.simt import lowered
from strata_jax.model.patches import code_digest, is_known

# Whoever turns these on to watch a start should see the usual one.
_ONLY_LOGGING = {"jax_log_compiles", "jax_explain_cache_misses", "jax_logging_level", "jax_debug_log_modules"}
_KNOWN_STRUCTURES = 4096


class _Unknown(Exception):
    """A value whose meaning could change without our noticing."""


def _spelled(value: Any) -> Any:
    """In a form whose `repr` is the same in every process, and differs if the value does."""
    match value:
        case None | int() | float() | str() | bytes() | range() | np.dtype() | np.generic():
            return value
        case jax.ShapeDtypeStruct():
            return value.shape, value.dtype, value.weak_type
        case type() | FunctionType() if is_known(value) and "<" not in value.__qualname__:
            return value.__module__, value.__qualname__
        case PyTreeDef():
            return _digest_of_structure(value)
        case tuple() | list():
            parts = value
        case Mapping():
            parts = list(value.items())
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        case _:
            raise _Unknown(type(value))
    return _spelled(type(value)), [_spelled(part) for part in parts]


@functools.lru_cache(_KNOWN_STRUCTURES)
def _digest_of_structure(structure: PyTreeDef) -> bytes:
    """A model's layers repeat a few structures, and each is in several programs."""
    spelled = _spelled(structure.node_data()), _spelled(structure.children())
    return hashlib.sha256(repr(spelled).encode()).digest()


def _key(subject: object, device: Any) -> str | None:
    try:
        code, spelled = code_digest(), _spelled(subject)
    except _Unknown:
        return None
    versions = jax.__version__, jaxlib.__version__, flax.__version__, np.__version__
    settings = sorted(item for item in jax.config.values.items() if item[0] not in _ONLY_LOGGING), invariant.value
    hardware = device.platform, device.device_kind, simt.multiprocessors()
    return code and hashlib.sha256(repr((code, versions, settings, hardware, spelled)).encode()).hexdigest()


class _Lowered(NamedTuple):
    exported: bytes  # empty for a program that calls back into Python, which cannot be kept
    outputs: Any  # their structure
    passed_on: list[int | None]  # for each output: the input that it is, if any

    @classmethod
    def of(cls, function: Callable[..., Any], inputs: Sequence[Any], platform: str) -> "_Lowered":
        found: list[Any] = []

        def computed(*arrays: Array) -> list[Array]:
            leaves, structure = jax.tree.flatten(function(*arrays))
            numbers = {id(array): number for number, array in enumerate(arrays)}
            found[:] = structure, [numbers.get(id(leaf)) for leaf in leaves]
            return [leaf for leaf in leaves if id(leaf) not in numbers]

        try:
            exported = export.export(jax.jit(computed), platforms=[platform])(*inputs)
        except NotImplementedError:
            return cls(b"", None, [])
        return cls(bytes(exported.serialize()), *found)

    def call(self, arrays: Sequence[Array]) -> Any:
        """As under `jax.jit`, an input that is unused is not taken, and one that is passed on is not copied."""
        exported = export.deserialize(bytearray(self.exported))
        used = set(exported.module_kept_var_idx)
        computed = iter(exported.call(*(x if i in used else jnp.zeros_like(x) for i, x in enumerate(arrays))))
        return self.outputs.unflatten(next(computed) if number is None else arrays[number] for number in self.passed_on)


def stored(function: Callable[..., Any], identity: object, device: Any) -> Callable[..., Any]:
    """`function`, to be given to `jax.jit` for that device. `identity` is all that it has closed over."""
    is_cpu_beside_gpu = device.platform == "cpu" and jax.default_backend() != "cpu"
    if is_cpu_beside_gpu:  # JAX cannot lower its callbacks for export there
        return function

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten((arguments, options))
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        described = [_shape_of(leaf) if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]
        folder = lowered.folder("programs")
        if folder is None or (key := _key((identity, structure, described), device)) is None:
            return function(*arguments, **options)

        def over_arrays(*given: Array) -> Any:
            remaining = iter(given)
            filled = (next(remaining) if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves)
            own_arguments, own_options = structure.unflatten(filled)
            return function(*own_arguments, **own_options)

        if (data := lowered.read(folder / key)) is None:
            platform = "cuda" if device.platform == "gpu" else device.platform
            data = pickle.dumps(_Lowered.of(over_arrays, list(map(_shape_of, arrays)), platform))
            lowered.write(folder / key, data)
        program: _Lowered = pickle.loads(data)  # whoever can write there can run code through JAX's entries too
        return program.call(arrays) if program.exported else function(*arguments, **options)

    return run


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)
