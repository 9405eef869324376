"""Runs the layers over whole sequences, keeping only each layer's input for the backward pass.

XLA compiles every call of a layer anew, which for a deep model takes minutes. So inside a traced function,
consecutive layers become one loop, whose body has a branch for each kind of layer.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from strata_jax.errors import StrataError
from strata_jax.model.decoder import Layer, LayerState, at_residual, run_layer
from strata_jax.model.points import Points, Tap, in_layer
from strata_jax.model.residual import Residual
from strata_jax.model.step import Step

type Captured = dict[str, Array]

_MOST_STACKED_BYTES = 2 << 30  # a loop needs a copy of the float weights; with more, the layers stay apart


def _apply(layer: Layer, residual: Residual, step: Step, points: Points) -> tuple[Residual, Captured]:
    before = jax.tree.leaves(layer)
    output = run_layer(layer, residual, LayerState(None, None), None, step, points)
    if [*map(id, jax.tree.leaves(layer))] != [*map(id, before)]:
        raise StrataError(
            "a layer changed one of its variables during the call, as dropout and sow do, and the change would be "
            "lost. Use a hook or a capture instead"
        )
    return layer.ffn_entry.settle(output.residual), output.captured


def _recomputed(layer: Layer, residual: Residual, step: Step, points: Points) -> tuple[Residual, Captured]:
    return jax.checkpoint(functools.partial(_apply, points=points))(layer, residual, step)


_traced_once = jax.jit(_recomputed, static_argnames="points")


def _one_layer(layer: Layer, residual: Residual, step: Step, points: Points) -> tuple[Residual, Captured]:
    """A hook is traced at every call, since what it closes over may have changed."""
    inner, outer = points.apart_from("residual")
    if inner.hooks:
        residual, captured = jax.jit(functools.partial(_recomputed, points=inner))(layer, residual, step)
    else:
        residual, captured = _traced_once(layer, residual, step, points=inner)
    tap = Tap(outer)
    return at_residual(layer, residual, step._replace(tap=tap)), captured | tap.captured


class _Parts(NamedTuple):
    """A layer's leaves. Each list has None where the other has a leaf."""

    floats: list[Any]
    quantised: list[Any]

    @classmethod
    def of(cls, layer: Layer) -> "_Parts":
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(layer)]
        floats = [leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else None for leaf in leaves]
        return cls(floats, [leaf if own is None else None for leaf, own in zip(leaves, floats, strict=True)])

    def leaves(self) -> list[Array]:
        return [quantised if own is None else own for own, quantised in zip(*self, strict=True)]


def _kinds(layers: Sequence[Layer]) -> list[list[int]]:
    """The places of the layers, grouped by all that tracing can tell apart."""
    places: dict[Any, list[int]] = {}
    for place, layer in enumerate(layers):
        leaves, structure = jax.tree.flatten(layer)
        places.setdefault((structure, *map(jax.typeof, leaves)), []).append(place)
    return list(places.values())


def _loop_pays(layers: Sequence[Layer]) -> bool:
    kinds = _kinds(layers)
    in_a_turn = sum(leaf.nbytes for kind in kinds for leaf in jax.tree.leaves(_Parts.of(layers[kind[0]]).floats))
    return len(kinds) < len(layers) and len(layers) * in_a_turn <= _MOST_STACKED_BYTES


@functools.partial(jax.jit, static_argnames="points")
def _in_a_loop(layers: list[Layer], residual: Residual, step: Step, points: Points) -> tuple[Residual, Captured]:
    """The float weights are stacked, to pass their gradients back. Quantised ones are too large, and are selected."""
    kinds, parts = _kinds(layers), [_Parts.of(layer) for layer in layers]
    kind_at, member_at = np.zeros((2, len(layers)), np.int32)
    stacks = []
    for number, kind in enumerate(kinds):
        kind_at[kind], member_at[kind] = number, range(len(kind))
        unused = jax.tree.map(jnp.zeros_like, parts[kind[0]].floats)
        floats = [each.floats if place in kind else unused for place, each in enumerate(parts)]
        stacks.append(jax.tree.map(lambda *leaves: jnp.stack(leaves), *floats))

    def as_kind(number: int, residual: Residual, member: Array, floats: list[Any]) -> tuple[Residual, Captured]:
        kind = kinds[number]
        quantised = lax.switch(member, [lambda place=place: parts[place].quantised for place in kind])
        layer = jax.tree.unflatten(jax.tree.structure(layers[kind[0]]), _Parts(floats[number], quantised).leaves())
        return _apply(layer, residual, step, points)

    @jax.checkpoint
    def turn(residual: Residual, own: tuple[Array, Array, list[Any]]) -> tuple[Residual, Captured]:
        kind, member, floats = own
        branches = [functools.partial(as_kind, number) for number in range(len(kinds))]
        return lax.switch(kind, branches, residual, member, floats)

    return lax.scan(turn, residual, (kind_at, member_at, stacks))


def run_layers(layers: Iterable[Layer], residual: Residual, step: Step, points: Points) -> tuple[Residual, Captured]:
    captured: Captured = {}
    for own, alike in itertools.groupby(enumerate(layers), lambda each: points.of_layer(each[0])):
        run = dict(alike)
        if isinstance(residual.streams, jax.core.Tracer) and not own.hooks and _loop_pays([*run.values()]):
            residual, stacked = _in_a_loop([*run.values()], residual, step, points=own)
            for place, number in enumerate(run):
                captured |= in_layer(number, {name: each[place] for name, each in stacked.items()})
            continue
        for number, layer in run.items():
            residual, seen = _one_layer(layer, residual, step, own)
            captured |= in_layer(number, seen)
    return residual, captured
