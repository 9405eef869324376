"""How functions become compiled programs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from strata_jax.model.linear import Block
from strata_jax.model.transfer import zeros_on
from strata_jax.runtime.stored_programs import stored

type Device = jax.Device  # type: ignore[valid-type]

COMPILER_OPTIONS = {
    # The compiler has no say in rounding: no wider intermediates, and no kernel chosen by timing.
    "xla_allow_excess_precision": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # It counts state that is updated in place several times, and warns that it cannot save that memory.
    "xla_disable_hlo_passes": "rematerialization",
}
# For the parts of a step. A loop or a branch outside the CUDA graph makes the host wait for its condition.
ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",  # a step's small bookkeeping kernels then overlap
    # The first turns a scan's slices into copies with offsets from the host, which takes the loop out of the graph.
    "xla_disable_hlo_passes": "dynamic-slice-annotator,rematerialization",
}
FOR_CPU = {
    "xla_cpu_prefer_vector_width": 512,  # with AVX-512, the 16 lanes of a strip are then one vector
    "xla_disable_hlo_passes": "small-while-loop-hoisting",  # it would give a product's loop to one thread
}
_NO_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
_OWN_SORT = {"xla_gpu_enable_cub_radix_sort": False}  # a call to CUB would cut the graph in two
_COMPILERS = 6  # threads. Lowering holds the interpreter, and cannot keep more of them busy.
_OUTPUTS_OF_A_PART = 4  # the latest are kept; requests' hooks and drafters can make any number of variants

_profiled = threading.Event()  # a trace is the whole process's


class Program:
    """A jitted function. In a trace on a GPU, it is compiled again without CUDA graphs.

    A layer's graph is updated for each layer's weights, and under the profiler that ends in a fault of the card.
    Elsewhere graphs stay, as a short prompt is much slower without them.
    """

    def __init__(self, function: Callable[..., Any], compiler_options: dict[str, Any], **options: Any) -> None:
        self._usual = jax.jit(function, compiler_options=compiler_options, **options)
        self._without_graphs = jax.jit(function, compiler_options=compiler_options | _NO_GRAPHS, **options)

    @property
    def _jitted(self) -> Any:
        return self._without_graphs if is_profiled() and jax.default_backend() == "gpu" else self._usual

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._jitted(*arguments, **options)

    def trace(self, *arguments: Any, **options: Any) -> jax.stages.Traced:
        return self._jitted.trace(*arguments, **options)

    def lower(self, *arguments: Any, **options: Any) -> jax.stages.Lowered:
        return self._jitted.lower(*arguments, **options)


@functools.cache
def program(
    function: Callable[..., Any],
    *,
    donate: tuple[int, ...] = (),
    static: tuple[str, ...] = (),
    one_graph: bool = False,
    for_cpu: bool = False,
    keep_unused: bool = False,
) -> Program:
    options = COMPILER_OPTIONS | ({**ONE_GRAPH, **_OWN_SORT} if one_graph else {}) | (FOR_CPU if for_cpu else {})
    return Program(function, options, donate_argnums=donate, static_argnames=static, keep_unused=keep_unused)


def _is_for_cpu(weights: object) -> bool:
    parts = jax.tree.leaves(weights, is_leaf=lambda each: isinstance(each, Block))
    return any(isinstance(each, Block) and each.for_cpu for each in parts)


def _drop_graphs() -> None:
    """Have XLA record all CUDA graphs afresh. It has no call for that, but does so whenever it loads a program."""
    new_program = jax.jit(lambda x: x + 1, compiler_options=ONE_GRAPH)
    new_program(np.zeros(1, np.int32)).block_until_ready()


@contextlib.contextmanager
def under_the_profiler() -> Iterator[None]:
    """To be put around a trace. A CUDA graph that lives across either of its ends can crash."""
    _drop_graphs()
    _profiled.set()
    try:
        yield
    finally:
        _profiled.clear()
        _drop_graphs()


def is_profiled() -> bool:
    return _profiled.is_set()


@functools.cache
def _over_leaves(function: Callable[..., Any], structure: Any, device: Device | None) -> Callable[..., Any]:
    def run(leaves: list[Array], *arguments: Any, **options: Any) -> Any:
        return function(structure.unflatten(leaves), *arguments, **options)

    run.__name__ = function.__name__.lstrip("_")
    return stored(run, (function, structure), device) if device else run


def bind(function: Callable[..., Any], module: object, **options: Any) -> functools.partial[Any]:
    """`function(module, ...)` as a program. The module is flattened once, and modules of one shape share it."""
    leaves, structure = jax.tree.flatten(module)
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Array)), None)
    compiled = program(_over_leaves(function, structure, device), for_cpu=_is_for_cpu(module), **options)
    return functools.partial(compiled, leaves)


def compile_chain(
    programs: Sequence[functools.partial[Any]], arguments_of: Callable[[int, Any], tuple[Any, ...]], first: Any
) -> None:
    """Compile programs from `bind` side by side, without running them. Their first calls would do it one by one.

    Each one's first result goes to the next. `arguments_of` makes a program's arguments from its number and that.
    """
    carried, results, sharding = first, dict[Any, Any](), jax.tree.leaves(first)[0].sharding
    with ThreadPoolExecutor(_COMPILERS, "strata-jax compiler") as compilers:
        compiling = []
        for number, bound in enumerate(programs):
            arguments = *bound.args, *arguments_of(number, carried)
            leaves, structure = jax.tree.flatten(arguments)
            kind = bound.func, structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
            if kind not in results:
                lowered = bound.func.lower(*arguments)  # type: ignore[attr-defined]
                results[kind] = jax.tree.map(lambda shape: shape.update(sharding=sharding), lowered.out_info[0])
                compiling.append(compilers.submit(lowered.compile))
            carried = results[kind]
        for each in compiling:
            each.result()


class _Shared(NamedTuple):
    """A tree whose leaves are passed once each. XLA would count a matrix that two roles share twice."""

    structure: Any
    places: tuple[int, ...]

    @classmethod
    def flatten(cls, tree: object) -> tuple[list[Array], "_Shared"]:
        leaves, structure = jax.tree.flatten(tree)
        distinct = {id(leaf): leaf for leaf in leaves}
        place_of = {key: place for place, key in enumerate(distinct)}
        return list(distinct.values()), cls(structure, tuple(place_of[id(leaf)] for leaf in leaves))

    def unflatten(self, leaves: list[Array]) -> Any:
        return self.structure.unflatten(leaves[place] for place in self.places)


@functools.cache
def _compile_part(
    part: Callable[..., Any], structure: _Shared, static: tuple[str, ...], device: Device, for_cpu: bool
) -> tuple[Any, Any]:
    """The part for tracing, and as a program whose first argument lends its buffers to the output."""

    def over_leaves(leaves: list[Array], state: Any, *inputs: Any, **options: Any) -> Any:
        return part(*structure.unflatten(leaves), state, *inputs, **options)

    traced = jax.jit(stored(over_leaves, (part, structure), device), static_argnames=static)

    def run(last_output: Any, leaves: list[Array], state: Any, *inputs: Any, **options: Any) -> Any:
        return traced(leaves, state, *inputs, **options)

    run.__name__ = part.__name__
    options = COMPILER_OPTIONS | ONE_GRAPH | (FOR_CPU if for_cpu else {})
    return traced, jax.jit(
        run, donate_argnums=(0, 2), static_argnames=static, keep_unused=True, compiler_options=options
    )


class Programs:
    """Runs the parts of a step on one device, over one role's weights.

    XLA replays a CUDA graph as it is only while every buffer keeps its address. Otherwise it records the kernels again,
    which takes the host several times as long as the card takes to run them. So the state is donated, and each output
    is written over the same part's last one, which is then gone.
    """

    def __init__(self, device: Device, weights: Any = None) -> None:
        self.device, self.weights = device, weights
        self._leaves, self._structure = _Shared.flatten(() if weights is None else (weights,))
        self._for_cpu = _is_for_cpu(weights)
        self._last_outputs: dict[tuple[Any, ...], Any] = {}

    def run(self, part: Callable[..., Any], state: Any, *inputs: Any, **options: Any) -> tuple[Any, Any]:
        """`part([weights,] state, *inputs, **options)`. The options are static."""
        traced, compiled = _compile_part(part, self._structure, tuple(options), self.device, self._for_cpu)
        leaves, structure = jax.tree.flatten(inputs)
        key = part, structure, *options.values(), *(leaf.shape for leaf in leaves)
        try:
            last_output = self._last_outputs.pop(key)
        except KeyError:
            for unused in [each for each in self._last_outputs if each[0] is part][:-_OUTPUTS_OF_A_PART]:
                del self._last_outputs[unused]
            shapes, _ = traced.eval_shape(self._leaves, state, *inputs, **options)
            last_output = zeros_on(self.device, shapes)
        output, state = compiled(last_output, self._leaves, state, *inputs, **options)
        self._last_outputs[key] = output
        return output, state

    def lower(self, part: Callable[..., Any], state: Any, *inputs: Any, **options: Any) -> jax.stages.Lowered:
        """What `run` would compile, for a part whose output is None."""
        _, compiled = _compile_part(part, self._structure, tuple(options), self.device, self._for_cpu)
        return compiled.lower(None, self._leaves, state, *inputs, **options)

    def forget_outputs(self) -> None:
        """After an error, which they may carry."""
        self._last_outputs.clear()
