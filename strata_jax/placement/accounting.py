"""Counts the memory that a plan uses, by device and role."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from strata_jax.checkpoint import Checkpoint, ModelConfig
from strata_jax.model import Layer, StateShape
from strata_jax.model.weights import Pending, distinct
from strata_jax.options import MOST_BIASES
from strata_jax.placement import workspace
from strata_jax.placement.plan import Location, Plan, StagePlan, draft_module, stage_sketch
from strata_jax.placement.report import Use


def _role(plan: Plan, stage: StagePlan) -> str:
    if len(plan.stages) == 1:
        return "main"
    return f"stage {plan.stages.index(stage) + 1}, layers {stage.layers[0]}-{stage.layers[-1]}"


def _state_bytes(layers: Iterable[Layer], shape: StateShape) -> list[int]:
    states = jax.eval_shape(lambda: [layer.empty_state(shape) for layer in layers])
    return [sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) for state in states]


def _weights_and_state(checkpoint: Checkpoint, plan: Plan) -> Iterator[Use]:
    config, counted = checkpoint.config, set[tuple[Location, Any]]()

    def weights(location: Location, role: str, what: str, tree: Any) -> Iterator[Use]:
        for each in distinct(tree):
            if (location, each.key) not in counted:  # a head or an embedding that two roles share is held once
                counted.add((location, each.key))
                yield Use("host" if each.on_host else location.device.name, role, what, each.nbytes)

    for stage, location in zip(plan.stages, plan.locations, strict=False):
        role, decoder = _role(plan, stage), stage_sketch(checkpoint, plan, stage)
        if decoder.embedding:
            yield from weights(location, role, "n-gram table", decoder.embedding.table)
            yield from weights(location, role, "embedding", decoder.embedding if plan.embedding_on_host else None)
        experts: list[Pending] = distinct([layer.ffn.experts for layer in decoder.layers])
        counted |= {(location, each.key) for each in experts}
        for each in experts:
            in_ram = each.nbytes - stage.fixed_experts * each.nbytes // each.shape[0]
            yield Use("host" if stage.cache else stage.device.name, role, "experts", in_ram)
        yield from weights(location, role, "dense weights", decoder)

        state = dict(zip(stage.layers, _state_bytes(decoder.layers, plan.shape), strict=True))
        held = f"state for {plan.shape.slots} x {plan.max_context} tokens"
        yield Use(stage.device.name, role, held, sum(state.values()))
        recurrent = sum(size for layer, size in state.items() if config.recurrent[layer])
        if plan.reuse and recurrent:  # the newest stays until the next is taken
            yield Use(stage.device.name, role, "one checkpoint", recurrent // plan.shape.slots)
        if plan.reuse and stage.cache:  # without a cache, the prompts' workspace is free for that
            per_token = (sum(state.values()) - recurrent) // (plan.shape.slots * plan.shape.capacity)
            idle = workspace.for_decoding(config, plan.window_rows)  # steps pause for such a copy
            if (beyond := workspace.for_blocks(per_token) - idle) > 0:
                yield Use(stage.device.name, role, "K/V on its way to or from a slot", beyond)
    last, words = plan.stages[-1], plan.shape.capacity + 2 * MOST_BIASES
    yield Use(last.device.name, _role(plan, last), "tokens and sampling options", 4 * plan.shape.slots * words)
    if plan.draft_device:
        head = draft_module(checkpoint, plan)
        yield from weights(plan.locations[-1], "drafter", "weights", head)
        yield Use(plan.draft_device.name, "drafter", "state", *_state_bytes([head.layer], plan.shape))


def chunk_workspace(config: ModelConfig, plan: Plan, location: Location) -> int:
    """What a prompt chunk needs there. With an expert cache, that includes one or two layers' experts."""
    slot_words = [size.words for stage in plan.stages_at(location) if stage.cache for size in stage.cache.sizes]
    staged = 4 * config.moe.experts * max(slot_words) if config.moe and slot_words else 0
    needs = functools.partial(workspace.for_chunk, config, plan.chunk, plan.shape.capacity, staged)
    on_kernels = plan.arithmetic.implementation != "reference"
    ahead = bool(staged) and on_kernels and workspace.copies_experts_ahead(config, plan.chunk)
    return max(needs(), needs(ahead=ahead))  # a chunk with hooks never copies ahead


def _caches_and_workspace(config: ModelConfig, plan: Plan) -> Iterator[Use]:
    for stage in plan.stages:
        if stage.cache:
            fixed, lent = (sum(getattr(size, name) for size in stage.cache.sizes) for name in ("fixed", "lent"))
            parts = [f"{count} {label}" for count, label in ((fixed, "not in RAM"), (lent, "lent to prompts")) if count]
            what = ", ".join([f"expert cache, {stage.cache.slots} slots", *parts])
            yield Use(stage.device.name, _role(plan, stage), what, stage.cache.nbytes)
    for location in dict.fromkeys(plan.locations):
        place, stages = location.device.name, plan.stages_at(location)
        if not stages:
            yield Use(place, "drafter", "workspace", workspace.for_drafter(config, plan.chunk, plan.window_rows))
            continue
        role, lent = _role(plan, stages[0]), sum(stage.lent_bytes for stage in stages)
        if (beside := chunk_workspace(config, plan, location) - lent) > 0:
            yield Use(place, role, f"workspace for chunks of {plan.chunk}", beside)
        yield Use(place, role, "workspace for decoding", workspace.for_decoding(config, plan.window_rows))


def _runtime(plan: Plan) -> Iterator[Use]:
    for location in dict.fromkeys(plan.locations):
        if location.device.platform == "gpu":
            yield Use(location.device.name, "runtime", "CUDA context and programs", workspace.GPU_RUNTIME)
            yield Use(location.device.name, "runtime", "gaps between arrays", workspace.GPU_GAPS)
    if any(stage.cache and stage.device.platform == "gpu" for stage in plan.stages):  # pinned RAM cannot make way
        yield Use("host", "runtime", "Python, JAX and loading", workspace.HOST_RUNTIME)
        yield Use("host", "runtime", "checkpoints", plan.reuse_memory)


def account(checkpoint: Checkpoint, plan: Plan) -> Plan:
    """The plan with its `uses` and `expert_slots`."""
    config = checkpoint.config
    uses = (*_weights_and_state(checkpoint, plan), *_caches_and_workspace(config, plan), *_runtime(plan))
    per_layer = config.moe.experts if config.moe else 0
    slots = sum(stage.cache_slots or len(stage.layers) * per_layer for stage in plan.stages)
    return dataclasses.replace(plan, uses=uses, expert_slots=slots)
