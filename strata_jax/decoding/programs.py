"""How functions become compiled programs, and how their results come back in one read."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

COMPILER_OPTIONS = {
    # The compiler has no say in rounding: no wider intermediates, and no kernel chosen by timing.
    "xla_allow_excess_precision": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # A trace shows what really runs.
    "xla_enable_command_buffers_during_profiling": True,
}
# For a program that is one loop: without these the host drives it, and waits for its condition each time round.
LOOP_IN_GRAPH = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,WHILE", "xla_gpu_graph_min_graph_size": 1}


@functools.cache
def program(
    function: Callable[..., Any], *, donate: tuple[int, ...] = (), static: tuple[str, ...] = (), loop: bool = False
) -> Any:
    options = COMPILER_OPTIONS | LOOP_IN_GRAPH if loop else COMPILER_OPTIONS
    return jax.jit(function, donate_argnums=donate, static_argnames=static, compiler_options=options)


@functools.cache
def _over_leaves(function: Callable[..., Any], structure: Any) -> Callable[..., Any]:
    def run(leaves: list[Array], *arguments: Any, **options: Any) -> Any:
        return function(structure.unflatten(leaves), *arguments, **options)

    run.__name__ = function.__name__.lstrip("_")
    return run


def bind(function: Callable[..., Any], module: Any, **options: Any) -> functools.partial[Any]:
    """`function(module, ...)` as a program. The module is flattened once, and modules of one shape share it."""
    leaves, structure = jax.tree.flatten(module)
    return functools.partial(program(_over_leaves(function, structure), **options), leaves)


@functools.cache
def _over_spent(function: Callable[..., Any], donate: tuple[int, ...], static: tuple[str, ...]) -> tuple[Any, Any]:
    traced = jax.jit(function, static_argnames=static)

    def run(spent: Any, *arguments: Any, **options: Any) -> Any:
        return traced(*arguments, **options)

    run.__name__ = function.__name__.lstrip("_")
    donated = (0, *(number + 1 for number in donate))
    return traced, jax.jit(
        run, donate_argnums=donated, static_argnames=static, keep_unused=True, compiler_options=COMPILER_OPTIONS
    )


class Recycling:
    """A program that writes each result over the one before, which is then gone.

    XLA replays a CUDA graph as it is only while every buffer keeps its address. Otherwise it records the kernels again,
    which takes the host several times as long as the card takes to run them.

    `function([module,] inputs, *others)` returns its result and then the successors of the arguments in `donate`. The
    result's shape must follow from the shape of `inputs` and the static options.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: Any,
        module: Any = None,
        *,
        donate: tuple[int, ...] = (),
        static: tuple[str, ...] = (),
    ) -> None:
        leaves, structure = jax.tree.flatten(module)
        self._device, self._bound = device, [] if module is None else [leaves]
        self._traced, self._run = _over_spent(
            function if module is None else _over_leaves(function, structure), donate, static
        )
        self._spent: dict[tuple[Any, ...], Any] = {}

    def __call__(self, inputs: Any, *others: Any, **options: Any) -> Any:
        key = *(leaf.shape for leaf in jax.tree.leaves(inputs)), *options.values()
        arguments, spent = (*self._bound, inputs, *others), self._spent.pop(key, None)
        if spent is None:
            spent = zeros_on(self._device, lambda: self._traced(*arguments, **options)[0])
        outputs = self._run(spent, *arguments, **options)
        self._spent[key] = outputs[0]
        return outputs


@functools.cache
def _filler(shapes: tuple[jax.ShapeDtypeStruct, ...], device: Any) -> Any:
    placed = jax.sharding.make_single_device_sharding(device)
    return jax.jit(lambda: [jnp.zeros(each.shape, each.dtype) for each in shapes], out_shardings=placed)


def zeros_on[T](device: Any, build: Callable[[], T]) -> T:
    """Zeros in the shape of what `build` returns, which touch no other device."""
    shapes, structure = jax.tree.flatten(jax.eval_shape(build))
    return jax.tree.unflatten(structure, _filler(tuple(shapes), device)())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parcel:
    """Pytrees of 32-bit arrays as one array, since each read from a device has a fixed price."""

    words: Array  # int32[words], or [trees, words]
    structure: Any = field(metadata={"static": True})
    kinds: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Parcel":
        leaves, structure = jax.tree.flatten(tree)
        words = jnp.concatenate([lax.bitcast_convert_type(leaf, jnp.int32).reshape(-1) for leaf in leaves])
        return cls(words, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def open(self) -> list[Any]:
        """Wait for the device, and return the trees in NumPy. A row of zeros stands for none."""
        edges = np.cumsum([math.prod(shape) for shape, _ in self.kinds])[:-1]
        return [
            self.structure.unflatten(
                part.view(dtype).reshape(shape)
                for part, (shape, dtype) in zip(np.split(row, edges), self.kinds, strict=True)
            )
            for row in np.atleast_2d(jax.device_get(self.words))
            if row.any()
        ]
