"""Finds how a model's weights differ from its checkpoint's, as tensors that are computed when they are read."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from strata_jax.checkpoint import Checkpoint, Tensor, quants
from strata_jax.checkpoint.hf_tensors import quantized
from strata_jax.errors import StrataError
from strata_jax.model import lora
from strata_jax.model.encoder import Affine
from strata_jax.model.linear import Linear, RoutedExperts
from strata_jax.model.weights import Loader, Pending

type Values = Callable[[int], Any]  # from an expert's number, or 0, to its float32 values


class _Weight(NamedTuple):
    """One of the checkpoint's tensors, and what the model holds in its place."""

    stored: Tensor
    values: Values
    suspects: Sequence[int]  # the numbers whose values may differ; all others are known to be the file's


def edited_tensors(
    model: nnx.Module, unloaded: nnx.Module, checkpoint: Checkpoint, type: str | None
) -> dict[str, Tensor]:
    """`unloaded` is the model as the checkpoint describes it, with pending leaves that are still quantised.

    An edited tensor keeps its type if that holds the new values exactly. Any other becomes F32, or else `type`.
    """
    names = {id(tensor): name for name, tensor in checkpoint.all_tensors.items()}
    compute = functools.lru_cache(1)(lambda values, number: np.asarray(values(number), np.float32))
    edited = {}
    for stored, values, suspects in _weights(model, unloaded, "model"):
        name, values = names[id(stored)], functools.partial(compute, values)
        changed = [number for number in suspects if not np.array_equal(values(number), _stored_values(stored, number))]
        if not changed:
            continue
        if all(_encoded_exactly(values(number), stored.type) is not None for number in changed):
            edited[name] = _patched(stored, values, changed)
        else:
            edited |= quantized({name: _as_floats(stored, values)}, type)
    return edited


def _weights(own: Any, unloaded: Any, path: str) -> Iterator[_Weight]:
    adapter = own if isinstance(unloaded, Linear) and lora.is_plain_adapter(own) else None
    if adapter is not None:
        own, path = adapter.base_module, f"{path}.base_module"
    _require_alike(own, unloaded, path)
    if isinstance(unloaded, Affine):
        yield from _weights(own.bias, unloaded.bias, f"{path}.bias")
    if adapter is not None:
        yield _Weight(unloaded.data.tensors[0], lambda _: lora.merged_values(adapter), [0])
    elif isinstance(unloaded, nnx.Param):
        yield _Weight(unloaded.get_value().tensors[0], lambda _: own.get_value(), [0])
    elif isinstance(unloaded, Linear):
        untouched = own.layout == unloaded.layout and not _changed_rows(own.data, unloaded.data)
        yield _Weight(unloaded.data.tensors[0], lambda _: own.values(), [] if untouched else [0])
    elif isinstance(unloaded, RoutedExperts):
        same_type = own.layouts == unloaded.layouts
        suspects = _changed_rows(own.data, unloaded.data) if same_type else range(len(own.data))
        for part, stored in enumerate(unloaded.data.tensors):
            yield _Weight(stored, functools.partial(own.matrix_values, part=part), suspects)
    elif isinstance(unloaded, nnx.List):
        for number, pair in enumerate(zip(own, unloaded, strict=True)):
            yield from _weights(*pair, f"{path}[{number}]")
    elif unloaded is not None:
        for name, child in vars(unloaded).items():
            if child is None or isinstance(child, nnx.Module | nnx.Param):
                yield from _weights(getattr(own, name), child, f"{path}.{name}")


def _outline(part: Any) -> str:
    """What a file's settings fix about a part of the model."""
    if isinstance(part, nnx.Param):
        return f"a weight of shape {list(part.get_value().shape)}"
    if isinstance(part, nnx.List):
        return f"{len(part)} layers"
    if type(part) in (Linear, Affine):
        return f"a matrix of shape {[part.out_features, part.in_features]}" + " with a bias" * (type(part) is Affine)
    if type(part) is RoutedExperts:
        return f"{part.data.shape[0]} experts of shape {[part.layouts[0].rows, part.layouts[0].columns]}"
    return "nothing" if part is None else f"a {type(part).__module__}.{type(part).__qualname__}"


def _require_alike(own: Any, unloaded: Any, path: str) -> None:
    if _outline(own) != _outline(unloaded):
        raise StrataError(
            f"cannot save {path}: it is {_outline(own)} where the architecture has {_outline(unloaded)}, "
            "and a GGUF holds only weights"
        )


def _changed_rows(words: Any, pending: Pending) -> list[int]:
    """Reading the file's words again is far quicker than dequantising both sides."""
    return np.flatnonzero((words != Loader().read(pending, None)).any(1)).tolist()


def _stored_values(stored: Tensor, number: int) -> np.ndarray:
    raw = stored.read(number, number + 1)[0] if len(stored.shape) == 3 else stored.read()
    return quants.dequantize(raw, stored.type)


def _encoded_exactly(values: np.ndarray, type: str) -> np.ndarray | None:
    if type in quants.READABLE_TYPES and not values.any():
        return np.zeros((*values.shape[:-1], quants.row_bytes(values.shape[-1], type)), np.uint8)
    if type not in quants.WRITABLE_TYPES:
        return None
    with np.errstate(over="ignore"):  # a value past the type's range is just one that it does not hold
        raw = quants.quantize(values, type)
    return raw if np.array_equal(quants.dequantize(raw, type), values) else None


def _patched(stored: Tensor, values: Values, changed: Sequence[int]) -> Tensor:
    def raw(number: int) -> Any:
        return _encoded_exactly(values(number), stored.type) if number in changed else stored.read(number, number + 1)

    return _by_matrix(stored.shape, stored.type, raw)


def _as_floats(stored: Tensor, values: Values) -> Tensor:
    return _by_matrix(stored.shape, "F32", lambda number: np.ascontiguousarray(values(number)).view(np.uint8))


def _by_matrix(shape: tuple[int, ...], type: str, raw: Callable[[int], np.ndarray]) -> Tensor:
    """A tensor from a function that gives the bytes of each of its matrices."""
    height = math.prod(shape[-2:-1])

    def take_rows(rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), quants.row_bytes(shape[-1], type)), np.uint8)
        for number in np.unique(rows // height).tolist():
            own = rows // height == number
            out[own] = raw(number).reshape(height, -1)[rows[own] % height]
        return out

    return Tensor(shape, type, lambda start, stop: take_rows(np.arange(start, stop)), take_rows)
