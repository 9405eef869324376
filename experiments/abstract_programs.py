"""The programs that a one-device plan runs, with shapes in place of arrays, so that they compile without the device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.expert_cache import Directory, ExpertCache
from pallas_kernels.expert_cache.ranking import rank
from pallas_kernels.invariance import invariant
from pallas_kernels.mailbox import Port, mailbox_shape
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Stacked
from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import DrafterRows, MtpProposer
from strata_jax.decoding.state import DecodeState, SequenceState, StageState
from strata_jax.decoding.step import DRAFTER, OWN_PROPOSER, SAMPLER, SEQUENCES, StepConfig, stage_role
from strata_jax.model import Decoder, LayerState
from strata_jax.options import LoadOptions
from strata_jax.placement.plan import Plan, adapts_width, draft_module, stage_module
from strata_jax.placement.workspace import copies_experts_ahead
from strata_jax.runtime import messages, roles, staging
from strata_jax.runtime.executors import HOST_LINK, Launched, decode_loop
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.programs import COMPILER_OPTIONS, ONE_GRAPH, program
from strata_jax.runtime.step_queue import MOST_PENDING


class Program(NamedTuple):
    name: str
    lower: Callable[[], jax.stages.Lowered]
    in_prompt: bool
    held_bytes: int = 0  # of the activations that are on the device while it runs
    one_graph: bool = False  # whether it must be. The host cannot feed a loop that it has to run itself.


def _array(*shape: int, dtype: Any = np.int32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _cache(decoder: Decoder, plan: Plan) -> ExpertCache | None:
    """As it is while decoding. It also cuts the layers' experts down to those in host RAM."""
    planned, policy = plan.stages[0], plan.expert_policy
    if planned.cache is None or policy is None:
        return None
    layout, shape = planned.cache, (len(decoder.layers), decoder.layers[0].ffn.experts.data.shape[0])
    for layer in decoder.layers:
        in_ram = layer.ffn.experts.data.pick(range(planned.fixed_experts, shape[1]), on_host=True)
        layer.ffn.experts.weight.set_value(in_ram)
    directory = jax.eval_shape(lambda: Directory.empty(*shape, layout.slots))
    ranking = jax.eval_shape(lambda it: rank(policy, policy.start(*shape), it.uses, it.owner), directory)
    kept, lent = (_array(rows, layout.row_words, dtype=np.uint32) for rows in (layout.kept_rows, layout.lent_rows))
    pool = Stacked(kept, lent) if layout.lent_rows else kept
    host_row = _array(*shape) if planned.fixed_experts else None
    return ExpertCache(pool, directory, layout, policy, ranking, host_row)


def _copying_ahead(
    decoder: Decoder, states: list[LayerState], cache: ExpertCache, batch: stage.Batch, lowering: Callable[..., Any]
) -> Iterator[Program]:
    residual, context, *_ = jax.eval_shape(stage.embed, decoder.embedding, batch)
    experts, words = cache.directory.slot_of.shape[1], max(each.ffn.experts.data.shape[1] for each in decoder.layers)
    staged, seen = _array(experts, words, dtype=np.uint32), set()
    given = staging.Operands(residual, dataclasses.replace(cache, staged=staged), context, _array(experts, 2))
    compiled = program(staging.layer_and_next_experts, donate=(1, 2), one_graph=True)
    for number, (layer, state) in enumerate(zip(decoder.layers, states, strict=True)):
        if (kind := jax.tree.structure(layer)) not in seen:
            seen.add(kind)
            lower = lowering(compiled, (layer, layer.ffn.experts.data), state, staged, given)
            held = _bytes((residual, residual, context, staged, staged))
            yield Program(f"layer {number}, copying ahead", lower, in_prompt=True, held_bytes=held, one_graph=True)


def of_plan(checkpoint: Checkpoint, options: LoadOptions, plan: Plan, device: Any) -> Iterator[Program]:
    """The fused loop first, and then what reads the largest prompt chunk."""
    config, slots, placed = checkpoint.config, plan.shape.slots, jax.sharding.make_single_device_sharding(device)

    def on_device(tree: Any) -> Any:
        return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=placed), tree)

    def lowering(jitted: Any, *arguments: Any, **static: Any) -> Callable[[], jax.stages.Lowered]:
        def lower() -> jax.stages.Lowered:
            with invariant(plan.invariant):
                return jitted.lower(*on_device(arguments), **static)

        return lower

    decoder = stage_module(checkpoint, plan, plan.stages[0])
    cache, layer_states = _cache(decoder, plan), jax.eval_shape(lambda: decoder.empty_state(plan.shape))
    proposer = drafter_state = None
    if plan.draft_device:
        head = draft_module(checkpoint, plan)
        proposer = MtpProposer(head, options.spec - 1, options.spec_min_p, adapts_width(options, plan))
        drafter_state = StageState([jax.eval_shape(lambda: head.layer.empty_state(plan.shape))], None)
    decoder, proposer = on_device((decoder, proposer))

    table = NgramReader(
        config.ngram, checkpoint.tensors["per_layer_token_embd"] if plan.ngram_table == "disk" else None
    )
    step = StepConfig(plan.window_rows, True, options.suffix_draft, table.lookback, end_tokens=(2,))
    format = messages.step_format(step, config, slots, table)
    inbox, mask_port, outbox = (
        Port(_array(*mailbox_shape(MOST_PENDING, each.size)), kernels=True)
        for each in (format.inputs, format.masks, format.output)
    )
    weights = {
        stage_role(0): decoder,
        DRAFTER: proposer,
        SEQUENCES: None,
        OWN_PROPOSER: None,
        SAMPLER: mask_port,
        HOST_LINK: (inbox, outbox),
    }
    sequences = jax.eval_shape(lambda: SequenceState.empty(plan.shape))
    launched = Launched(DecodeState(sequences, (StageState(layer_states, cache),), drafter_state), _array(1))
    loop = jax.jit(
        decode_loop, static_argnames="format", donate_argnums=1, compiler_options=COMPILER_OPTIONS | ONE_GRAPH
    )
    yield Program("decode loop", lowering(loop, weights, launched, format=format), in_prompt=False, one_graph=True)

    if cache and isinstance(cache.pool, Stacked):
        lent_part, cache = cache.pool.second, dataclasses.replace(cache, pool=cache.pool.first)
        yield Program("lend slots", lowering(roles.lend_program, cache, lent_part, implementation="cuda"), False)

    rows = jax.eval_shape(functools.partial(Rows.of, plan.chunk, chunk=True), *[_array(slots)] * 4)
    ngram_rows = _array(plan.chunk, *table.row_shape, dtype=np.uint8) if table.on_disk else None
    batch = stage.Batch(_array(plan.chunk, table.lookback), rows, ngram_rows)
    yield Program("embed", lowering(program(stage.embed), decoder.embedding, batch), in_prompt=True)
    residual, context, *_ = jax.eval_shape(stage.embed, decoder.embedding, batch)
    embedded, seen = _bytes((residual, context)), set()  # the last chunk's may still be held
    for number, (layer, state) in enumerate(zip(decoder.layers, layer_states, strict=True)):
        arguments = layer, residual, state, cache, context
        if (kind := jax.tree.structure(arguments)) not in seen:
            seen.add(kind)
            lower = lowering(program(stage.layer, donate=(2, 3)), *arguments)
            yield Program(f"layer {number}", lower, in_prompt=True, held_bytes=embedded + _bytes(residual))
        with invariant(plan.invariant):
            residual = jax.eval_shape(stage.layer, *arguments)[0]
    if cache and copies_experts_ahead(config, plan.chunk):
        yield from _copying_ahead(decoder, layer_states, cache, batch, lowering)
    if proposer:
        hidden = _array(plan.chunk, config.streams if config.hyper else 1, config.width, dtype=np.float32)
        fill = program(MtpProposer.draft_fill, donate=(1,), static=("chunk",))
        drafter_rows = DrafterRows(hidden, _array(plan.chunk), *[_array(slots)] * 3)
        lower = lowering(fill, proposer, drafter_state, drafter_rows, chunk=True)
        yield Program("draft fill", lower, in_prompt=True, held_bytes=2 * _bytes(hidden))
