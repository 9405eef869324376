"""What each role needs whatever the context and the chunk: its weights, and the size of its state."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from pallas_kernels.attention import PAGE, Pages
from strata_jax.checkpoint import Checkpoint
from strata_jax.model import Layer, StateShape
from strata_jax.model.weights import Pending, distinct
from strata_jax.placement.plan import Place, Plan, StagePlan, draft_module, stage_module
from strata_jax.placement.report import Use


@dataclass(frozen=True)
class LayerExperts:
    count: int
    words: int  # of each
    nbytes: int  # that loading all takes


class Footprint(NamedTuple):
    role: str
    place: Place
    weights: list[Use]  # without the routed experts
    experts: list[LayerExperts]
    recurrent_bytes: int  # of one batch slot
    page_rows: int


def _state_sizes(layers: Sequence[Layer], kv: str) -> tuple[int, int]:
    """Recurrent bytes and page rows."""
    states = jax.eval_shape(lambda: [layer.empty_state(StateShape(1, PAGE, kv)) for layer in layers])
    parts = jax.tree.leaves(states, is_leaf=lambda node: isinstance(node, Pages))
    recurrent = sum(each.size * each.dtype.itemsize for each in parts if not isinstance(each, Pages))
    return recurrent, sum(each.format.rows for each in parts if isinstance(each, Pages))


def _stage_name(plan: Plan, stage: StagePlan) -> str:
    if len(plan.stages) == 1:
        return "main"
    return f"stage {plan.stages.index(stage) + 1}, layers {stage.layers[0]}-{stage.layers[-1]}"


def _measure(checkpoint: Checkpoint, plan: Plan) -> Iterator[Footprint]:
    counted: set[tuple[Place, Hashable]] = set()  # a head or an embedding that two roles share is held once

    def not_yet_counted(place: Place, tree: Any) -> list[Pending]:
        new = [each for each in distinct(tree) if (place, each.key) not in counted]
        counted.update((place, each.key) for each in new)
        return new

    def of_role(role: str, place: Place, layers: Sequence[Layer], named_trees: dict[str, Any]) -> Footprint:
        routed = not_yet_counted(place, [layer.ffn.experts for layer in layers])
        weights = [
            Use("host" if each.on_host else place.device.name, role, what, each.nbytes)
            for what, tree in named_trees.items()
            for each in not_yet_counted(place, tree)
        ]
        experts = [LayerExperts(each.shape[0], each.shape[1], each.nbytes) for each in routed]
        return Footprint(role, place, weights, experts, *_state_sizes(layers, plan.shape.kv))

    for stage in plan.stages:
        decoder = stage_module(checkpoint, plan, stage)
        trees = {
            "n-gram table": decoder.embedding and decoder.embedding.table,
            "embedding": decoder.embedding if plan.embedding_on_host else None,
            "dense weights": decoder,
        }
        yield of_role(_stage_name(plan, stage), stage.place, list(decoder.layers), trees)
    if plan.draft_device:
        head = draft_module(checkpoint, plan)
        yield of_role("drafter", plan.places[-1], [head.layer], {"weights": head})


_KNOWN: weakref.WeakKeyDictionary[Checkpoint, dict[Hashable, list[Footprint]]] = weakref.WeakKeyDictionary()


def footprints(checkpoint: Checkpoint, plan: Plan) -> list[Footprint]:
    """Of each stage, and then of the drafter. Building the modules is slow, and the plans that are tried share them."""
    forms = plan.arithmetic, plan.draft_arithmetic, plan.embedding_on_host, plan.ngram_table, plan.shape.kv
    key = plan.stages, tuple(plan.places), tuple(pool.cached for pool in plan.pools), forms
    known = _KNOWN.setdefault(checkpoint, {})
    if key not in known:
        known[key] = list(_measure(checkpoint, plan))
    return known[key]
