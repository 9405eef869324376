"""What each role needs whatever the context and the chunk: its weights, and the size of its state."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from pallas_kernels.attention import PAGE, Pages
from strata_jax.checkpoint import Checkpoint
from strata_jax.model import Layer, StateShape
from strata_jax.model.serving import EditedCheckpoint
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


class _StateSizes(NamedTuple):
    recurrent_bytes: int
    page_rows: int


class _Part:
    """The pending arrays of a module with one layer. Building it is slow, so the plans that are tried share it."""

    def __init__(self, layer: Layer, named_trees: dict[str, Any]) -> None:
        self._layer = layer
        self._sizes_by_kv: dict[str, _StateSizes] = {}
        self.experts = distinct(layer.ffn.experts)
        self.arrays = {what: distinct(tree) for what, tree in named_trees.items()}

    def state_sizes(self, kv: str) -> _StateSizes:
        if kv not in self._sizes_by_kv:
            state = jax.eval_shape(lambda: self._layer.empty_state(StateShape(1, PAGE, kv)))
            leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Pages))
            self._sizes_by_kv[kv] = _StateSizes(
                recurrent_bytes=sum(each.size * each.dtype.itemsize for each in leaves if not isinstance(each, Pages)),
                page_rows=sum(each.format.rows for each in leaves if isinstance(each, Pages)),
            )
        return self._sizes_by_kv[kv]


_PARTS: weakref.WeakKeyDictionary[Checkpoint, dict[Hashable, _Part]] = weakref.WeakKeyDictionary()


def _layer_part(checkpoint: Checkpoint, plan: Plan, stage: StagePlan, number: int) -> _Part:
    """The first layer comes with the embedding, and the last with the head."""
    is_at_an_end = number in (0, checkpoint.config.layers - 1)
    ends = (plan.embedding_on_host, plan.ngram_table) if is_at_an_end else None
    device = stage.device if isinstance(checkpoint, EditedCheckpoint) else None  # its arrays may lie there already
    key = number, plan.arithmetic, plan.pool_at(stage.place).cached, ends, device
    known = _PARTS.setdefault(checkpoint, {})
    if key not in known:
        decoder = stage_module(checkpoint, plan, stage._replace(layers=range(number, number + 1)))
        trees = {
            "n-gram table": decoder.embedding and decoder.embedding.table,
            "embedding": decoder.embedding if plan.embedding_on_host else None,
            "dense weights": decoder,
        }
        known[key] = _Part(decoder.layers[0], trees)
    return known[key]


def _drafter_part(checkpoint: Checkpoint, plan: Plan) -> _Part:
    key = "drafter", plan.draft_arithmetic, plan.pool_at(plan.places[-1]).cached, plan.embedding_on_host
    known = _PARTS.setdefault(checkpoint, {})
    if key not in known:
        head = draft_module(checkpoint, plan)
        known[key] = _Part(head.layer, {"weights": head})
    return known[key]


def _stage_name(plan: Plan, stage: StagePlan) -> str:
    if len(plan.stages) == 1:
        return "main"
    return f"stage {plan.stages.index(stage) + 1}, layers {stage.layers[0]}-{stage.layers[-1]}"


def _measure(checkpoint: Checkpoint, plan: Plan) -> Iterator[Footprint]:
    counted: dict[Place, set[Hashable]] = {}  # a head or an embedding that two roles share is held once

    def of_role(role: str, place: Place, parts: Sequence[_Part]) -> Footprint:
        held = counted.setdefault(place, set())

        def not_yet_counted(arrays: list[Pending]) -> list[Pending]:
            new = [each for each in arrays if each.key not in held]
            held.update(each.key for each in new)
            return new

        routed = [each for part in parts for each in not_yet_counted(part.experts)]
        weights = [
            Use("host" if each.on_host else place.device.name, role, what, each.nbytes)
            for part in parts
            for what, arrays in part.arrays.items()
            for each in not_yet_counted(arrays)
        ]
        sizes = [part.state_sizes(plan.shape.kv) for part in parts]
        return Footprint(
            role,
            place,
            weights,
            experts=[LayerExperts(each.shape[0], each.shape[1], each.nbytes) for each in routed],
            recurrent_bytes=sum(each.recurrent_bytes for each in sizes),
            page_rows=sum(each.page_rows for each in sizes),
        )

    for stage in plan.stages:
        layers = [_layer_part(checkpoint, plan, stage, number) for number in stage.layers]
        yield of_role(_stage_name(plan, stage), stage.place, layers)
    if plan.draft_device:
        yield of_role("drafter", plan.places[-1], [_drafter_part(checkpoint, plan)])


_KNOWN: weakref.WeakKeyDictionary[Checkpoint, dict[Hashable, list[Footprint]]] = weakref.WeakKeyDictionary()


def footprints(checkpoint: Checkpoint, plan: Plan) -> list[Footprint]:
    """Of each stage, and then of the drafter. Many of the plans that are tried have the same."""
    forms = plan.arithmetic, plan.draft_arithmetic, plan.embedding_on_host, plan.ngram_table, plan.shape.kv
    key = plan.stages, tuple(plan.places), tuple(pool.cached for pool in plan.pools), forms
    known = _KNOWN.setdefault(checkpoint, {})
    if key not in known:
        known[key] = list(_measure(checkpoint, plan))
    return known[key]
