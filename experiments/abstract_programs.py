"""The programs that a one-device plan runs, with shapes in place of arrays, so that they compile without the device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.desk import DESK_SHAPE
from pallas_kernels.expert_cache import Arena, Directory, ExpertCache, Pool, RamLevel
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.expert_cache.ranking import rank
from pallas_kernels.invariance import invariant
from pallas_kernels.mailbox import Port, mailbox_shape
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Mapped, Stacked
from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import DrafterRows, MtpProposer
from strata_jax.decoding.state import (
    DRAFTER,
    OWN_PROPOSER,
    SAMPLER,
    SEQUENCES,
    Caches,
    DecodeState,
    Held,
    RoleState,
    SequenceState,
    stage_role,
)
from strata_jax.decoding.step import StepConfig
from strata_jax.model import Decoder, DraftHead, Layer, LayerState, Source
from strata_jax.model.encoder import TOKEN_SIDE, Patches
from strata_jax.model.picture_rows import GivenEmbeddings, Rotary
from strata_jax.model.serving import engine_encoder
from strata_jax.options import LoadOptions
from strata_jax.placement.host_memory import by_address
from strata_jax.placement.plan import Plan, adapts_width, draft_module, landing_shape, stage_module
from strata_jax.placement.workspace import copies_experts_ahead
from strata_jax.runtime import messages, resources, staging
from strata_jax.runtime.executors import HOST_LINK, Launched, decode_loop
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.pictures import encode_part
from strata_jax.runtime.programs import COMPILER_OPTIONS, ONE_GRAPH, program
from strata_jax.runtime.step_queue import MOST_PENDING
from strata_jax.runtime.steps import shortlisted_vocab
from strata_jax.runtime.stored_programs import stored


class Program(NamedTuple):
    name: str
    lower: Callable[[], jax.stages.Lowered]
    rows: int  # of the prompt chunk that it reads, or 0
    held_bytes: int = 0  # of the activations that are on the device while it runs
    one_graph: bool = False  # whether it must be. The host cannot feed a loop that it has to run itself.


def _array(*shape: int, dtype: Any = np.int32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _pool(layers: list[Layer], plan: Plan) -> Pool:
    """As it is while decoding."""
    (planned,), policy = plan.pools, plan.expert_policy
    layout = planned.layout
    memory = Stacked(tuple(_array(rows, ROW_WORDS, dtype=np.uint32) for rows in layout.array_rows))
    if policy is None:
        return Pool(memory, layout)
    shape = plan.cache_layers, layers[0].ffn.experts.data.shape[0]
    directory = jax.eval_shape(lambda: Directory.empty(*shape, layout.slots))
    ranking = jax.eval_shape(lambda it: rank(policy, policy.start(*shape), it.uses, it.owner), directory)
    ram = jax.eval_shape(functools.partial(RamLevel.empty, *shape, planned.arena)) if planned.arena else None
    return Pool(memory, layout, ExpertCache(directory, ranking, policy, ram))


def _mapped(rows: int, width: int, dtype: Any) -> Mapped:
    return Mapped(_array(1, width, dtype=dtype), (rows, width), np.dtype(dtype))


def _with_arrays(pool: Pool, count: int) -> Pool:
    return dataclasses.replace(pool, memory=Stacked(pool.memory.parts[:count]))


def _copying_ahead(
    decoder: Decoder, states: list[LayerState], pool: Pool, batch: stage.Batch, lowering: Callable[..., Any]
) -> Iterator[Program]:
    residual, context, *_ = jax.eval_shape(stage.embed, decoder.embedding, batch)
    experts = pool.cache.directory.slot_of.shape[1]
    words = max(each.ffn.experts.data.shape[1] for each in decoder.layers)
    staged, seen = _array(experts, words, dtype=np.uint32), set()
    given = staging.Operands(residual, staged, context, _array(experts, dtype=bool))
    for number, (layer, state) in enumerate(zip(decoder.layers, states, strict=True)):
        if (kind := jax.tree.structure(layer)) not in seen:
            seen.add(kind)
            lower = lowering((layer, staging.LayerExperts.of(layer)), state, pool, staged, given)
            held = _bytes((residual, residual, context, staged, staged))
            yield Program(f"layer {number}, copying ahead", lower, batch.recent.shape[0], held, one_graph=True)


def _encoding(checkpoint: Checkpoint, plan: Plan, tokens: int, lowering: Callable[..., Any]) -> Iterator[Program]:
    """While one part of the encoder runs, the next one's weights arrive."""
    pending = engine_encoder(checkpoint, Source({}, plan.arithmetic.implementation))
    encoder = jax.tree.map(lambda leaf: _array(*leaf.shape, dtype=leaf.dtype), pending)
    run, rows = program(encode_part), plan.rows_for_picture(tokens)
    patches = jax.eval_shape(Patches.of, _array(TOKEN_SIDE, TOKEN_SIDE * tokens, 3, dtype=np.uint8))
    x, grid = jax.eval_shape(encode_part, encoder.patch_embed, patches)
    held = _bytes((x, grid, encoder.blocks[0], encoder.merger))
    yield Program("encode: patches", lowering(run, encoder.patch_embed, patches), rows, held)
    yield Program("encode: block", lowering(run, encoder.blocks[0], x, grid), rows, held)
    yield Program("encode: merger", lowering(run, encoder.merger, x), rows, held)


def of_plan(
    checkpoint: Checkpoint, options: LoadOptions, plan: Plan, device: Any, *, all_buckets: bool = False
) -> Iterator[Program]:
    """The fused loop first, and then what reads the largest prompt chunk, or each size of chunk."""
    config, slots, placed = checkpoint.config, plan.shape.slots, jax.sharding.make_single_device_sharding(device)

    def on_device(tree: Any) -> Any:
        return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=placed), tree)

    def lowering(jitted: Any, *arguments: Any, **static: Any) -> Callable[[], jax.stages.Lowered]:
        def lower() -> jax.stages.Lowered:
            with invariant(plan.invariant):
                return jitted.lower(*on_device(arguments), **static)

        return lower

    def kept(function: Callable[..., Any], **options: Any) -> Any:
        """As the engine runs it: by way of its stored form."""
        return program(stored(function, function, device), **options)

    decoder = stage_module(checkpoint, plan, plan.stages[0])
    head = draft_module(checkpoint, plan) if plan.draft_device else None
    layers = {stage_role(0): list(decoder.layers)} | ({DRAFTER: [head.layer]} if head else {})
    states = jax.eval_shape(
        lambda: {role: Held([each.empty_state(plan.shape) for each in own]) for role, own in layers.items()}
    )
    pool = _pool([layer for own in layers.values() for layer in own], plan)
    (planned,) = plan.pools
    if planned.arena:
        arena, desk = _mapped(planned.arena.array_rows[0], ROW_WORDS, np.uint32), _mapped(*DESK_SHAPE, np.int32)
        landing = _mapped(*landing_shape(config, plan, planned.arena), np.uint32)
        for experts in (layer.ffn.experts for own in layers.values() for layer in own):
            experts.weight.set_value(Arena(arena, desk, landing, experts.data.shape))
    modules: list[Decoder | DraftHead] = [decoder, head] if head else [decoder]
    for module in modules:
        by_address(module, lambda pending: pending.on_host, lambda it: _array(1, *it.shape[1:], dtype=it.dtype))
    caches = Caches(states, [Held(pool)], tuple((role, 0) for role in layers))
    proposer = head and MtpProposer(head, options.spec - 1, options.spec_min_p, adapts_width(options, plan))
    decoder, proposer = on_device((decoder, proposer))

    table = NgramReader(
        config.ngram, checkpoint.tensors["per_layer_token_embd"] if plan.ngram_table == "disk" else None
    )
    shortlist_of = shortlisted_vocab(checkpoint, options)
    step = StepConfig(plan.window_rows, True, options.suffix_draft, table.lookback, (2,), shortlist_of)
    format = messages.step_format(step, config, plan, table, adapts=adapts_width(options, plan))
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
    sequences = jax.eval_shape(lambda: SequenceState.empty(plan.shape, sees=plan.sees))
    launched = Launched(DecodeState(sequences, caches), _array(1))
    loop = stored(decode_loop, decode_loop, device)
    loop = jax.jit(loop, static_argnames="format", donate_argnums=1, compiler_options=COMPILER_OPTIONS | ONE_GRAPH)
    yield Program("decode loop", lowering(loop, weights, launched, format=format), rows=0, one_graph=True)

    for count, last in enumerate(pool.memory.parts[1:], 1):
        lower = lowering(resources.lend_program, _with_arrays(pool, count), last, implementation="cuda")
        yield Program(f"lend array {count}", lower, rows=0)

    if planned.arena:
        lost = _array(pool.layout.slots, dtype=bool)
        level, others = pool.cache.ram, pool.with_cache(ram=None)
        lower = lowering(resources.write_back_program, level, others, arena, lost, implementation="cuda")
        yield Program("write back", lower, rows=0)

    layer_states = states[stage_role(0)].value
    for tokens in plan.picture_buckets if all_buckets else plan.picture_buckets[-1:]:
        yield from _encoding(checkpoint, plan, tokens, lowering)
    for size in plan.buckets if all_buckets else plan.buckets[:1]:
        lending = _with_arrays(pool, planned.arrays_beside(size))
        rows = jax.eval_shape(functools.partial(Rows.of, size, chunk=True), *[_array(slots)] * 4)
        ngram_rows = _array(size, *table.row_shape, dtype=np.uint8) if table.on_disk else None
        rotary = Rotary(_array(size, 3), _array(size, 3)) if plan.sees else None
        given = GivenEmbeddings(_array(size, config.width, dtype=np.float32), _array(size, dtype=bool))
        pictures = given if plan.sees else None
        batch = stage.Batch(_array(size, table.lookback), rows, ngram_rows, rotary, pictures)
        yield Program("embed", lowering(kept(stage.embed), decoder.embedding, batch), size)
        residual, context, *_ = jax.eval_shape(stage.embed, decoder.embedding, batch)
        embedded, seen = _bytes((residual, context)), set()  # the last chunk's may still be held
        for number, (layer, state) in enumerate(zip(decoder.layers, layer_states, strict=True)):
            arguments = layer, residual, state, lending, context
            if (kind := jax.tree.structure(arguments)) not in seen:
                seen.add(kind)
                lower = lowering(kept(stage.layer, donate=(2, 3)), *arguments)
                yield Program(f"layer {number}", lower, size, embedded + _bytes(residual))
            with invariant(plan.invariant):
                residual = jax.eval_shape(stage.layer, *arguments)[0]
        if planned.cached and copies_experts_ahead(config, size):
            ahead = functools.partial(lowering, kept(staging.layer_and_next_experts, donate=(1, 2, 3), one_graph=True))
            yield from _copying_ahead(decoder, layer_states, lending, batch, ahead)
        if proposer:
            hidden = _array(size, config.streams if config.hyper else 1, config.width, dtype=np.float32)
            fill = kept(MtpProposer.draft_fill, donate=(1,), static=("chunk",))
            by_slot = _array(slots)
            drafter_rows = DrafterRows(hidden, _array(size), by_slot, by_slot, by_slot, rotary, pictures)
            lower = lowering(fill, proposer, RoleState(states[DRAFTER], Held(lending)), drafter_rows, chunk=True)
            yield Program("draft fill", lower, size, 2 * _bytes(hidden))
