"""Lazy rearrangements of tensors. Each returns a tensor that does its work when it is read."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

type ArrayFunction = Callable[[np.ndarray], np.ndarray]

_VALUES_PER_STEP = 1 << 20  # bounds the float32 copy that a conversion holds
_BYTES_WORTH_A_READ = 1 << 16


def reshape(tensor: Tensor, *leading: int) -> Tensor:
    """The same rows under other leading axes."""
    return dataclasses.replace(tensor, shape=(*leading, tensor.shape[-1]))


def pick_rows(tensor: Tensor, leading: Sequence[int], source: ArrayFunction) -> Tensor:
    """Row i of the result is row `source(i)` of `tensor`. For slices and local shuffles."""

    def read_rows(start: int, stop: int) -> np.ndarray:
        rows = source(np.arange(start, stop))
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        if len(rows) * tensor.row_bytes >= len(runs) * _BYTES_WORTH_A_READ:
            return np.concatenate([tensor.read_rows(int(run[0]), int(run[-1]) + 1) for run in runs])
        first = int(rows.min())
        return tensor.read_rows(first, int(rows.max()) + 1)[rows - first]

    shape = (*leading, tensor.shape[-1])
    return Tensor(shape, tensor.type, read_rows, lambda rows: tensor.take_rows(source(rows)), tensor.files)


def subset_rows(tensor: Tensor, ids: np.ndarray) -> Tensor:
    """Scattered rows of a matrix."""

    def take_rows(rows: np.ndarray) -> np.ndarray:
        return tensor.take_rows(ids[rows].astype(np.int64))

    shape = (len(ids), tensor.shape[-1])
    return Tensor(shape, tensor.type, lambda start, stop: take_rows(np.arange(start, stop)), take_rows)


def split_rows(name: str, tensor: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Cut a matrix, or each matrix of a stack, after its `first` rows."""
    if len(tensor.shape) < 2 or tensor.shape[-2] <= first:
        raise StrataError(f"tensor {name} has shape {list(tensor.shape)}; it should have more than {first} rows")
    *stack, total, _ = tensor.shape

    def part(start: int, count: int) -> Tensor:
        return pick_rows(tensor, (*stack, count), lambda rows: rows // count * total + start + rows % count)

    return part(0, first), part(first, total - first)


def join_rows(name: str, parts: Sequence[Tensor]) -> Tensor:
    """One matrix from the rows of several."""
    if len({(part.type, part.shape[-1]) for part in parts}) != 1:
        raise StrataError(f"the parts of tensor {name} differ in type or width")
    edges = np.cumsum([0, *(part.rows for part in parts)])

    def read_rows(start: int, stop: int) -> np.ndarray:
        spans = zip(parts, edges[:-1].tolist(), edges[1:].tolist(), strict=True)
        return np.concatenate(
            [p.read_rows(max(start, a) - a, min(stop, b) - a) for p, a, b in spans if a < stop and start < b]
        )

    def take_rows(rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), parts[0].row_bytes), np.uint8)
        owners = np.searchsorted(edges, rows, side="right") - 1
        for owner in np.unique(owners):
            mine = owners == owner
            out[mine] = parts[owner].take_rows(rows[mine] - edges[owner])
        return out

    files = tuple(dict.fromkeys(file for part in parts for file in part.files))
    return Tensor((int(edges[-1]), parts[0].shape[-1]), parts[0].type, read_rows, take_rows, files)


def join_columns(name: str, left: Tensor, right: Tensor) -> Tensor:
    if (left.type, left.shape[:-1]) != (right.type, right.shape[:-1]):
        raise StrataError(f"the halves of tensor {name} differ in type or height")
    return Tensor(
        (*left.shape[:-1], left.shape[-1] + right.shape[-1]),
        left.type,
        lambda start, stop: np.hstack([left.read_rows(start, stop), right.read_rows(start, stop)]),
        lambda rows: np.hstack([left.take_rows(rows), right.take_rows(rows)]),
    )


def rearranged(parts: Sequence[Tensor], shape: Sequence[int], arrange: Callable[..., np.ndarray]) -> Tensor:
    """A small float tensor, whose values `arrange` makes of the parts' without changing any."""
    type = parts[0].type if all(part.type == parts[0].type in quants.FLOAT_TYPES for part in parts) else "F32"

    def take_rows(rows: np.ndarray) -> np.ndarray:
        values = arrange(*(part.values() for part in parts))
        return quants.quantize(values.reshape(-1, shape[-1])[rows], type)

    return Tensor(tuple(shape), type, lambda start, stop: take_rows(np.arange(start, stop)), take_rows)


def convert(tensor: Tensor, type: str, change: ArrayFunction | None = None) -> Tensor:
    """The tensor stored as `type`, after `change` has mapped its float32[n, width] rows."""
    if type == tensor.type and change is None:
        return tensor
    size, step = quants.row_bytes(tensor.shape[-1], type), max(1, _VALUES_PER_STEP // tensor.shape[-1])

    def converted(count: int, fetch: Callable[[int, int], np.ndarray]) -> np.ndarray:
        out = np.empty((count, size), np.uint8)
        for low in range(0, count, step):
            values = quants.dequantize(fetch(low, min(low + step, count)), tensor.type)
            out[low : low + step] = quants.quantize(change(values) if change else values, type)
        return out

    return Tensor(
        tensor.shape,
        type,
        lambda start, stop: converted(stop - start, lambda low, high: tensor.read_rows(start + low, start + high)),
        lambda rows: converted(len(rows), lambda low, high: tensor.take_rows(rows[low:high])),
        tensor.files,
    )


def scaled(tensor: Tensor, scales: np.ndarray) -> Tensor:
    """Each matrix of a stack times its own scale. NVFP4 keeps its codes, F32 its type, and the rest become F16."""
    rows_each = tensor.rows // len(scales)
    type = {"NVFP4": quants.SCALED_NVFP4, "F32": "F32"}.get(tensor.type, "F16")

    def multiplied(raw: np.ndarray, rows: np.ndarray) -> np.ndarray:
        by_row = scales[rows // rows_each]
        if tensor.type == "NVFP4":
            return quants.scale_nvfp4(raw, by_row)
        return quants.quantize(quants.dequantize(raw, tensor.type) * by_row[:, None], type)

    return Tensor(
        tensor.shape,
        type,
        lambda start, stop: multiplied(tensor.read_rows(start, stop), np.arange(start, stop)),
        lambda rows: multiplied(tensor.take_rows(rows), rows),
        tensor.files,
    )


def deinterleave_rows(name: str, tensor: Tensor, groups: int, runs: Sequence[int]) -> list[Tensor]:
    """A matrix that is `groups` times a run of rows of each part in turn, as those parts."""
    period = sum(runs)
    if tensor.shape[:-1] != (groups * period,):
        raise StrataError(f"tensor {name} has shape {list(tensor.shape)}; it should have {groups * period} rows")

    def part(start: int, count: int) -> Tensor:
        return pick_rows(tensor, (groups * count,), lambda rows: rows // count * period + start + rows % count)

    return [part(sum(runs[:index]), count) for index, count in enumerate(runs)]
