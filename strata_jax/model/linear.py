"""The modules that hold weight matrices, and the base of those that are built from them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels import differentiable
from pallas_kernels.invariance import invariant
from pallas_kernels.matmul import matmul
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE, by_tile
from pallas_kernels.weights import PLAIN, Experts, Layout, Matrix, unpack
from pallas_kernels.weights.tiles import read_expert
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.errors import StrataError
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.weights import Pending, Source

type Projection = Any  # a Linear, or whatever module took its place: float32[rows, in] to float32[rows, out]


@functools.partial(jax.jit, static_argnames="layout")
def _floats(words: Array, layout: Layout) -> Array:
    return unpack(words.reshape(layout.shape), layout)[: layout.rows]


def _as_plain(layout: Layout) -> Layout:
    return dataclasses.replace(layout, type=PLAIN, in_lanes=False)


def _checked(name: str, values: ArrayLike, layout: Layout) -> Array:
    matrix = jnp.asarray(values, jnp.float32)
    if matrix.shape != (layout.rows, layout.columns):
        raise StrataError(f"{name} has shape {[layout.rows, layout.columns]}, and these values {list(matrix.shape)}")
    return matrix


def _beside(old: Any, new: Array) -> Array:
    """Where `old` was put, if it was put anywhere."""
    return jax.device_put(new, old.sharding) if getattr(old, "committed", False) else new


class Linear(nnx.Module):
    """`x @ W.T`. `weight` is float32[out, in] if `layout` is plain, and else the quantised matrix as uint32 tiles."""

    def __init__(self, source: Source, name: str | Tensor) -> None:
        matrix = source.matrix(name)
        self.weight = nnx.Param(matrix.data)
        self.layout = matrix.layout
        self.name = name if isinstance(name, str) else "output"  # in the file, within its layer
        self.file_type = matrix.data.tensors[0].type if isinstance(matrix.data, Pending) else "F32"
        self.implementation = source.implementation
        self.differentiable = source.differentiable

    @property
    def in_features(self) -> int:
        return self.layout.columns

    @property
    def out_features(self) -> int:
        return self.layout.rows

    @property
    def sizes(self) -> dict[str, int]:
        return {"in": self.in_features, "out": self.out_features}

    @property
    def data(self) -> Any:
        return self.weight.get_value()

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.data, self.layout)

    def values(self) -> Annotated[Array, "out in"]:
        """W as float32."""
        return _floats(self.data, self.layout)

    def set_values(self, values: ArrayLike) -> None:
        """Replace W. It is float32 from then on, so nothing is rounded."""
        self.weight.set_value(_beside(self.data, _checked(self.name, values, self.layout)))
        self.layout = _as_plain(self.layout)

    def zero(self) -> None:
        """W keeps its type: zero bytes are zeros in all of them."""
        self.weight.set_value(jnp.zeros_like(self.data))

    @checks_shapes
    def take(self, ids: Annotated[Array, "rows"]) -> Annotated[Array, "rows in"]:
        """Those rows of W as float32: an embedding look-up."""
        return self.matrix.take(ids)

    @checks_shapes
    def __call__(self, x: Annotated[Array, "rows in"]) -> Annotated[Array, "rows out"]:
        if self.differentiable:
            return differentiable.product(x, self.matrix)
        return matmul(x, self.matrix, implementation=self.implementation)[0]


_LINEAR_CALL = Linear.__call__


class Expert(NamedTuple):
    """One routed expert as float32. It computes `(silu(x @ gate.T) * (x @ up.T)) @ down.T`."""

    gate: Array  # [inner, width]
    up: Array  # [inner, width]
    down: Array  # [width, inner]


@functools.partial(jax.jit, static_argnames="part")
def _matrix_in(experts: Experts, number: Any, part: int) -> Array:
    layout = experts.layouts[part]
    return _floats(read_expert(experts.data, number, layout.words, experts.start(part)), layout)


def _expert_in(experts: Experts, number: Any) -> Expert:
    return Expert(*(_matrix_in(experts, number, part) for part in range(len(experts.layouts))))


def _as_row(matrices: Iterable[Array]) -> Array:
    return jnp.concatenate([matrix.ravel() for matrix in matrices])


class RoutedExperts(nnx.Module):
    """A row of `weight` for each expert: its gate, up and down matrices one after another, as `layouts` describes."""

    def __init__(self, source: Source, *, on_host: bool) -> None:
        experts = source.experts(on_host)
        self.weight = nnx.Param(experts.data)
        self.layouts = experts.layouts
        self.file_types = tuple(tensor.type for tensor in experts.data.tensors)

    @property
    def data(self) -> Any:
        return self.weight.get_value()

    def values(self, number: int) -> Expert:
        """One expert's matrices."""
        return _expert_in(self.held_in(self.data), self._checked_number(number))

    def matrix_values(self, number: int, part: int) -> Array:
        """`values(number)[part]`, without the work for the others."""
        return _matrix_in(self.held_in(self.data), self._checked_number(number), part)

    def set_values(self, number: int, expert: Expert) -> None:
        """Replace one expert. All of this layer's are float32 from then on, since they share an array."""
        number = self._checked_number(number)
        if not isinstance(expert, tuple) or len(expert) != len(Expert._fields):
            raise StrataError(f"an expert is three matrices: gate, up and down; not a {type(expert).__name__}")
        row = _as_row(map(_checked, Expert._fields, expert, self.layouts))
        data = self.data
        if self.layouts[0].type != PLAIN:
            quantised = self.held_in(data)
            data = lax.map(lambda each: _as_row(_expert_in(quantised, each)), jnp.arange(len(data)))
        self.weight.set_value(data.at[number].set(_beside(data, row)))
        gate, up, down = map(_as_plain, self.layouts)
        self.layouts = gate, up, down

    def zero(self, *numbers: int) -> None:
        """Make these experts return zeros. They keep their type, and the router still chooses them."""
        rows = np.array([self._checked_number(number) for number in numbers], np.int32)
        self.weight.set_value(self.data.at[rows].set(0))

    def _checked_number(self, number: Any) -> int:
        """JAX would clamp an index that is out of range, or drop the write."""
        is_whole = np.ndim(number) == 0 and np.issubdtype(np.asarray(number).dtype, np.integer)
        if not is_whole or not 0 <= number < len(self.data):
            raise StrataError(f"there is no expert {number!r}: they are 0 to {len(self.data) - 1}")
        return int(number)

    def held_in(self, data: Any) -> Experts:
        """As the kernels take them, from the rows of `data`: their own, or an expert cache's."""
        return Experts(data, self.layouts)


def value_of(param: nnx.Param[Any] | None) -> Any:
    return None if param is None else param.get_value()


class Block(nnx.Module):
    """A part of the decoder. It knows the model's sizes, and how its arithmetic is done."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        self._config = config  # private, or a display would repeat it in every module
        self.implementation = source.implementation
        self.differentiable = source.differentiable
        self.for_cpu = source.for_cpu

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def sizes(self) -> dict[str, int]:
        return {"width": self.config.width, "streams": self.config.streams, "vocab": self.config.vocab}

    def fuses(self, *projections: Projection) -> bool:
        """Whether a kernel may read these weights directly. One that was replaced or wrapped must be called."""
        return not self.differentiable and all(type(each).__call__ is _LINEAR_CALL for each in projections)

    def project(self, x: Array, *parts: Projection | tuple[Projection, Projection], trim: bool = True) -> list[Array]:
        """Apply each projection to x[rows, in], in one launch as far as they fuse.

        A pair (gate, up) gives `silu(gate(x)) * up(x)`. Without `trim`, a result may have padding after its columns.
        """
        fused: dict[int, Any] = {}
        for place, part in enumerate(parts):
            if isinstance(part, tuple) and self.fuses(*part):
                fused[place] = tuple(each.matrix for each in part)
            elif not isinstance(part, tuple) and self.fuses(part):
                fused[place] = part.matrix
        products = matmul(x, *fused.values(), implementation=self.implementation, trim=trim) if fused else []
        results = dict(zip(fused, products, strict=True))
        return [results[place] if place in results else self._call(part, x) for place, part in enumerate(parts)]

    def _call(self, part: Projection | tuple[Projection, Projection], x: Array) -> Array:
        def apply(x: Array) -> Array:
            return jax.nn.silu(part[0](x)) * part[1](x) if isinstance(part, tuple) else part(x)

        return self.row_wise(apply, x.astype(jnp.float32))

    def row_wise[Result](self, function: Callable[..., Result], *arrays: Any) -> Result:
        """Apply plain JAX code so that a row of a window rounds alike in a batch of any size."""
        if self.for_cpu:
            return by_tile(function, *arrays, loop_above=TILE)
        may_be_window = not self.differentiable and len(jax.tree.leaves(arrays)[0]) <= MOST_WINDOW_ROWS
        return by_tile(function, *arrays) if may_be_window or invariant.value else function(*arrays)
