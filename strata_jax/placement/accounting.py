"""Counts the memory that a plan uses, by device and role."""

import dataclasses
import functools
from collections.abc import Iterator

from pallas_kernels.attention import PAGE
from strata_jax.checkpoint import Checkpoint
from strata_jax.options import MOST_BIASES
from strata_jax.placement import encoder_room, workspace
from strata_jax.placement.footprint import Footprint, footprints
from strata_jax.placement.plan import Place, Plan, PoolPlan, landing_shape
from strata_jax.placement.prepared_layer import file_bytes
from strata_jax.placement.report import Use


def roles_at(checkpoint: Checkpoint, plan: Plan, place: Place) -> list[Footprint]:
    return [each for each in footprints(checkpoint, plan) if each.place == place]


def chunk_workspace(checkpoint: Checkpoint, plan: Plan, place: Place, rows: int) -> int:
    """What a prompt chunk of so many rows needs there. With an expert cache: one or two layers' experts too."""
    config, roles = checkpoint.config, roles_at(checkpoint, plan, place)
    stages = [each for each in roles if each.role != "drafter"]
    if not stages:
        return workspace.for_drafter(config, rows, plan.window_rows)
    is_cached = plan.pool_at(place).cached
    staged = max(4 * layer.count * layer.words for each in stages for layer in each.experts) if is_cached else 0
    needs = functools.partial(workspace.for_chunk, config, rows, plan.shape.capacity, staged)
    on_kernels = plan.arithmetic.implementation != "reference"
    ahead = bool(staged) and on_kernels and workspace.copies_experts_ahead(config, rows)
    restoring = sum(each.recurrent_bytes for each in roles) if plan.reuse else 0
    encoder = checkpoint.encoder if place == plan.places[0] else None
    encoding = encoder_room.workspace(encoder, plan, rows) if encoder else 0
    embeddings = 4 * rows * config.width if encoder else 0  # of a chunk's pictures, held while its layers run
    return max(
        embeddings + max(needs(), needs(ahead=ahead)), restoring, encoding
    )  # a chunk with hooks never copies ahead


def step_workspace(checkpoint: Checkpoint, plan: Plan, pool: PoolPlan) -> int:
    """Steps pause while pages are copied, so the two share it."""
    return max(workspace.for_decoding(checkpoint.config, plan.window_rows), workspace.for_pages(pool.page_bytes))


def _weights_and_state(plan: Plan, role: Footprint) -> Iterator[Use]:
    pool, device = plan.pool_at(role.place), role.place.device.name
    yield from role.weights
    for layer in role.experts:
        if pool.arena:
            yield Use("disk", role.role, "experts, as a prepared copy", file_bytes(layer.count, layer.words))
        else:
            yield Use("host" if pool.cached else device, role.role, "experts", layer.nbytes)
    if role.recurrent_bytes:
        yield Use(device, role.role, f"state of a batch of {plan.shape.slots}", plan.shape.slots * role.recurrent_bytes)
    if role.recurrent_bytes and plan.reuse and not pool.lent_above:  # the newest stays until the next is taken
        yield Use(device, role.role, "one snapshot", role.recurrent_bytes)


def _describe(plan: Plan, pool: PoolPlan) -> str:
    pages = f"{PAGE * min(plan.frames, len(pool.layout.page_starts))} tokens of K/V"
    if not pool.cached:
        return f"pool: {pages}"
    lent = sum(sum(size.lent) for size in pool.layout.sizes)
    slots = f"{pool.layout.slots} expert slots" + (f" ({lent} lent to prompts)" if lent else "")
    return f"pool: {slots}, {'and' if pool.layout.own_pages >= plan.frames else 'or up to'} {pages}"


def _pool_and_workspace(checkpoint: Checkpoint, plan: Plan, pool: PoolPlan) -> Iterator[Use]:
    device, role = pool.place.device.name, roles_at(checkpoint, plan, pool.place)[0].role
    yield Use(device, role, _describe(plan, pool), pool.layout.nbytes)
    if pool.arena:
        yield Use("host", role, f"arena: {pool.arena.slots} expert slots", pool.arena.nbytes)
        landing = landing_shape(checkpoint.config, plan, pool.arena)
        yield Use("host", role, f"landing: {landing.experts} experts from disk", 4 * landing.experts * landing.words)
    if pool.arena and pool.place.device.platform == "gpu":
        yield Use("host", "runtime", "processes that read experts", workspace.STEP_READERS)
    if (beside := chunk_workspace(checkpoint, plan, pool.place, plan.buckets[0]) - pool.layout.lent_bytes()) > 0:
        yield Use(device, role, f"workspace for chunks of {plan.buckets[0]}", beside)
    if role != "drafter":
        yield Use(device, role, "workspace for decoding", step_workspace(checkpoint, plan, pool))
    if pool.place.device.platform == "gpu":
        yield Use(device, "runtime", "CUDA context and programs", workspace.GPU_RUNTIME)
        yield Use(device, "runtime", "gaps between arrays", workspace.GPU_GAPS)


def _experts_on_disk(checkpoint: Checkpoint, plan: Plan, pool: PoolPlan) -> int:
    if not pool.arena:
        return 0
    experts = sum(layer.count for role in roles_at(checkpoint, plan, pool.place) for layer in role.experts)
    return max(0, experts - pool.layout.slots - pool.arena.slots)


def account(checkpoint: Checkpoint, plan: Plan) -> Plan:
    """The plan with its `uses`, and the figures that follow from them."""
    roles = footprints(checkpoint, plan)
    uses = [use for role in roles for use in _weights_and_state(plan, role)]
    uses += encoder_room.host_uses(checkpoint.encoder, plan) if checkpoint.encoder else ()
    last, words = roles[len(plan.stages) - 1], plan.shape.capacity + 2 * MOST_BIASES
    uses.append(Use(last.place.device.name, last.role, "tokens and sampling options", 4 * plan.shape.slots * words))
    uses += [use for pool in plan.pools for use in _pool_and_workspace(checkpoint, plan, pool)]
    if any(pool.cached and pool.place.device.platform == "gpu" for pool in plan.pools):  # pinned RAM cannot make way
        uses.append(Use("host", "runtime", "Python, JAX and loading", workspace.HOST_RUNTIME))
        uses.append(Use("host", "runtime", "snapshots and their K/V", plan.reuse_memory))
    resident = [role for role in roles[: len(plan.stages)] if not plan.pool_at(role.place).cached]
    return dataclasses.replace(
        plan,
        uses=tuple(uses),
        expert_slots=sum(pool.layout.slots for pool in plan.pools)
        + sum(layer.count for role in resident for layer in role.experts),
        experts_on_disk=sum(_experts_on_disk(checkpoint, plan, pool) for pool in plan.pools),
        snapshot_bytes=sum(role.recurrent_bytes for role in roles),
    )
