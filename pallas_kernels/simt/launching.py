"""Launches a kernel body on a GPU through Pallas, or on a CPU through the interpreter."""

import dataclasses
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.simt import lowered, ptx
from pallas_kernels.simt.interpreter import POISON, Machine
from pallas_kernels.simt.mapped import Mapped, memory_of
from pallas_kernels.simt.memory import Buffer, Space, Stacked
from pallas_kernels.simt.tracing import instructions_in

# "reference" is plain jax.numpy; "cuda" is the kernel; "interpret" is the same kernel body, run in NumPy.
Implementation = Literal["reference", "cuda", "interpret"]

_WARPGROUP = 128
_H200_MULTIPROCESSORS = 132  # for the interpreter, and for compiling without a card
_THREADS_AT_ONCE = 1 << 16


def multiprocessors() -> int:
    """Of this process's card. Grids may follow it, as long as no order of sums does."""
    return getattr(jax.devices()[0], "core_count", _H200_MULTIPROCESSORS)


def check_implementation(name: str) -> None:
    if name not in get_args(Implementation):
        raise ValueError(f"the implementation must be one of {', '.join(get_args(Implementation))}, not {name!r}")


def _map_stacked(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Replace each `Stacked` of a tree by `function` of it, and of what the other trees have in its place."""

    def replace(node: Any, *beside: Any) -> Any:
        return function(node, *beside) if isinstance(node, Stacked) else (node, *beside)[-1]

    return jax.tree.map(replace, tree, *others, is_leaf=lambda node: isinstance(node, Stacked))


def _is_mapped(node: Any) -> bool:
    return isinstance(node, Mapped)


def _operands(leaves: list[Any]) -> list[jax.Array]:
    return [leaf.handle if _is_mapped(leaf) else leaf for leaf in leaves]


def _one_buffer(stacked: Stacked) -> Buffer:
    return dataclasses.replace(stacked.parts[0], shape=stacked.shape, stacked=stacked)


def _split_like(stacked: Stacked, whole: jax.Array) -> Stacked:
    return Stacked(tuple(jnp.split(whole, stacked.first_rows[1:])))


def _check_for_a_result(name: str, jaxpr: Any, buffers: list[Buffer]) -> None:
    pointers = (pointer for instruction in instructions_in(jaxpr) for pointer in instruction.pointers if pointer)
    if not any(buffers[number].space == "global" for pointer in pointers for number in pointer.buffers):
        raise ValueError(f"{name} touches no output and no state, so the compiler would drop it for a GPU")


def launch(
    body: Callable[[SimpleNamespace], None],
    name: str,
    implementation: Implementation,
    *,
    blocks: int,
    threads: int,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    shared: Mapping[str, Any] | None = None,
) -> SimpleNamespace:
    """Run `body` in `blocks` blocks of `threads` threads, a multiple of 128.

    `inputs` and `state` are pytrees of arrays; `outputs` and `shared` of `jax.ShapeDtypeStruct`. An input may also be
    `Mapped`. The body receives them all by name as `Buffer`s. Returns the outputs and the state, which is updated in
    place, by name.
    """
    check_implementation(implementation)
    if threads % _WARPGROUP:
        raise ValueError(f"{name}: {threads} threads are not whole warpgroups")
    given_state = dict(state or {})
    if implementation == "interpret":
        inputs, state = _map_stacked(lambda stacked: jnp.concatenate(stacked.parts), (dict(inputs), given_state))
    flattened = (jax.tree.flatten(dict(each or {}), _is_mapped) for each in (inputs, state, outputs, shared))
    groups, trees = zip(*flattened, strict=True)
    spaces: tuple[Space, ...] = ("input", "global", "global", "shared")

    def by_name(leaves: list[Any], structures: tuple[Any, ...]) -> dict[str, Any]:
        remaining, named = iter(leaves), dict[str, Any]()
        for tree in structures:
            named |= tree.unflatten([next(remaining) for _ in range(tree.num_leaves)])
        return named

    described = [(leaf, space) for group, space in zip(groups, spaces, strict=True) for leaf in group]
    buffers = [
        Buffer(tuple(leaf.shape), np.dtype(leaf.dtype), "mapped" if _is_mapped(leaf) else space, number)
        for number, (leaf, space) in enumerate(described)
    ]
    memory = SimpleNamespace(**_map_stacked(_one_buffer, by_name(buffers, trees)))
    jaxpr = jax.make_jaxpr(lambda: body(memory))()

    def kernel(*arrays: jax.Array) -> list[jax.Array]:
        refs = [jax.new_ref(leaf) for leaf in arrays[len(groups[0]) :]]
        produced = plgpu.kernel(
            lambda *all_refs: ptx.emit(jaxpr, buffers, all_refs),
            out_type=groups[2],
            scratch_types=[plgpu.SMEM(leaf.shape, leaf.dtype) for leaf in groups[3]],
            grid=(blocks,),
            grid_names=("block",),
            num_threads=threads // _WARPGROUP,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
            ),
        )(*arrays[: len(groups[0])], *refs)
        return [*map(jax.freeze, refs), *produced]

    if implementation == "interpret":
        _check_for_a_result(name, jaxpr, buffers)
        results = _interpret(jaxpr, buffers, blocks, threads, *groups[:3])
    else:
        settings = name, blocks, threads, buffers, [len(group) for group in groups]
        results = lowered.call(kernel, [*_operands(groups[0]), *groups[1]], settings, jaxpr)
    named = by_name(results, trees[1:3])
    if implementation == "interpret":
        joined = {each: named[each] for each in given_state}
        named |= _map_stacked(_split_like, given_state, joined)
    return SimpleNamespace(**named)


def _interpret(
    jaxpr: Any,
    buffers: list[Buffer],
    blocks: int,
    threads: int,
    inputs: list[jax.Array],
    state: list[jax.Array],
    outputs: list[Any],
) -> list[jax.Array]:
    results = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in (*state, *outputs)]

    def run(*arrays: jax.Array) -> list[np.ndarray]:
        own = (memory_of(x) if it.space == "mapped" else np.array(x) for x, it in zip(arrays, buffers, strict=False))
        words = [array.reshape(-1).view(np.uint32) for array in own]
        words += [np.full(leaf.size * leaf.dtype.itemsize // 4, POISON, np.uint32) for leaf in outputs]
        step = _THREADS_AT_ONCE // threads
        with np.errstate(all="ignore"):  # threads that are masked off compute on poison
            for first in range(0, blocks, step):
                machine = Machine(
                    np.arange(first, min(blocks, first + step)), threads, dict(zip(buffers, words, strict=False))
                )
                machine.run(jaxpr, [])
        return [
            each.view(leaf.dtype).reshape(leaf.shape) for each, leaf in zip(words[len(inputs) :], results, strict=True)
        ]

    return jax.pure_callback(run, results, *_operands(inputs), *state)
