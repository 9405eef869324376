"""Decides which places get an expert cache, how large each pool is, and what then stays in host RAM."""

import bisect
import dataclasses

from pallas_kernels.expert_cache import Policy, PoolLayout
from strata_jax.checkpoint import Checkpoint
from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions, flag_name
from strata_jax.placement.accounting import account, chunk_workspace, roles_at
from strata_jax.placement.devices import Capability
from strata_jax.placement.expert_policies import DEFAULT, POLICIES, check_policy
from strata_jax.placement.plan import Place, Plan, PoolPlan
from strata_jax.placement.pool_sizing import PoolSizing

type Sizings = dict[Place, PoolSizing]  # of the places that have a cache

_WORTH_A_LOAN = 0.75  # of the next larger one. Each loan is one more array for the kernels to tell apart.
_BITS_OF_AN_ARENA = 5  # significant ones: steps of 1 GiB from 16 to 32 GiB


def with_resident_experts(checkpoint: Checkpoint, plan: Plan) -> Plan:
    """The plan with pools that hold the pages of one full context, and nothing else."""
    plan = dataclasses.replace(plan, pools=tuple(map(PoolPlan, dict.fromkeys(plan.places))))

    def pages_only(pool: PoolPlan) -> PoolPlan:
        page_rows = sum(role.page_rows for role in roles_at(checkpoint, plan, pool.place))
        return pool._replace(layout=PoolLayout((), page_rows, plan.context_pages if page_rows else 0))

    return account(checkpoint, dataclasses.replace(plan, pools=tuple(map(pages_only, plan.pools))))


def _is_crowded(plan: Plan, device: Capability) -> bool:
    budget = dict(plan.budgets)[device.name]
    limited = device.platform != "cpu" or budget < device.free_bytes  # a CPU's memory is the host's
    return limited and plan.total(device.name) > budget


def _wish(checkpoint: Checkpoint, plan: Plan, pool: PoolPlan, wanted: int | str) -> PoolSizing:
    """A slot for every expert, or `wanted` slots for each stage, all of the stages' largest size."""
    assert checkpoint.config.moe is not None
    roles, moe = roles_at(checkpoint, plan, pool.place), checkpoint.config.moe
    layers = [layer for role in roles for layer in role.experts]
    sizing = PoolSizing(tuple(layers), plan.window_rows * moe.used, pool.layout.page_rows, plan.context_pages)
    if not isinstance(wanted, int):
        return dataclasses.replace(sizing, room=sizing.expert_bytes)
    if wanted < (least := min(moe.experts, sizing.window_experts)):
        need = f"one window of {plan.window_rows} rows needs a minimum of {least} slots"
        raise StrataError(f"--expert-cache {wanted} is too small: {need}")
    stages = [role for role in roles if role.role != "drafter"]
    largest = max(layer.words for role in stages for layer in role.experts)
    layers = [dataclasses.replace(layer, words=max(largest, layer.words)) for layer in layers]
    return dataclasses.replace(sizing, layers=tuple(layers), given_slots=wanted * len(stages))


def _loans(checkpoint: Checkpoint, plan: Plan, place: Place) -> dict[int, int]:
    """The bytes to lend to chunks of up to so many rows, the largest first."""
    loans: dict[int, int] = {}
    for rows in plan.buckets:
        needed = chunk_workspace(checkpoint, plan, place, rows)
        if not loans or needed <= _WORTH_A_LOAN * min(loans.values()):
            loans[rows] = needed
    return loans


def _with_caches(checkpoint: Checkpoint, plan: Plan, sizings: Sizings) -> Plan:
    def sized(pool: PoolPlan) -> PoolPlan:
        if not pool.cached:
            return pool
        layout, lent_above = sizings[pool.place].lay_out(), [*list(_loans(checkpoint, plan, pool.place))[1:], 0]
        # A pool with few slots to lend has no use for its last arrays.
        arrays = [number for number, rows in enumerate(layout.array_rows[1:]) if rows]
        sizes = tuple(size._replace(lent=tuple(size.lent[number] for number in arrays)) for size in layout.sizes)
        lent_above = [lent_above[number] for number in arrays]
        return PoolPlan(pool.place, True, dataclasses.replace(layout, sizes=sizes), tuple(lent_above))

    return account(checkpoint, dataclasses.replace(plan, pools=tuple(map(sized, plan.pools))))


def _grants(checkpoint: Checkpoint, plan: Plan, wishes: Sizings) -> Sizings:
    """On a device that cannot hold its wishes, the pools lend the prompts' workspace, and share what is left."""
    wished, grants = _with_caches(checkpoint, plan, wishes), dict(wishes)
    for name, budget in plan.budgets:
        if wished.total(name) <= budget:
            continue
        own = {
            place: dataclasses.replace(wish, loans=tuple(_loans(checkpoint, plan, place).values()))
            for place, wish in wishes.items()
            if place.device.name == name
        }
        theirs = sum(wished.pool_at(place).layout.nbytes + wish.loans[0] for place, wish in own.items())
        if plan.reuse:  # a snapshot then passes through the loan too
            theirs += sum(role.recurrent_bytes for place in own for role in roles_at(checkpoint, plan, place))
        spare = budget - wished.total(name) + theirs - sum(wish.least_room for wish in own.values())
        for place, wish in own.items():
            share = spare * wish.expert_bytes // sum(each.expert_bytes for each in own.values())
            grants[place] = dataclasses.replace(wish, room=wish.least_room + share)
    return grants


def _with_arenas(checkpoint: Checkpoint, plan: Plan, sizings: Sizings, free_ram: int, *, is_measured: bool) -> Plan:
    """The RAM that is left becomes arenas, shared by what each pool cannot hold."""

    def with_rooms(rooms: dict[Place, int]) -> Plan:
        arenas = {place: sizings[place].lay_out_arena(room) for place, room in rooms.items()}
        pools = tuple(pool._replace(arena=arenas.get(pool.place)) for pool in plan.pools)
        return account(checkpoint, dataclasses.replace(plan, pools=pools))

    least = {place: sizing.lay_out_arena(0).nbytes for place, sizing in sizings.items()}
    spare = max(0, free_ram - with_rooms(least).ram)
    if is_measured:  # it differs a little at every start, and another size of arena is other programs
        spare -= spare % (1 << max(0, spare.bit_length() - _BITS_OF_AN_ARENA))
    needs = {place: max(1, each.expert_bytes - plan.pool_at(place).layout.nbytes) for place, each in sizings.items()}
    return with_rooms({place: least[place] + spare * needs[place] // sum(needs.values()) for place in sizings})


def _policy(checkpoint: Checkpoint, plan: Plan, choice: str | Policy) -> Policy:
    if isinstance(choice, str):
        return POLICIES[DEFAULT if choice == "auto" else choice]
    assert checkpoint.config.moe is not None
    in_worker = any(place.in_worker for place in plan.places)
    check_policy(choice, checkpoint.config.layers, checkpoint.config.moe.experts, in_worker=in_worker)
    return choice


def _embedding_can_leave(checkpoint: Checkpoint) -> bool:
    """Not if it is also the output matrix, which every step reads whole."""
    embedding = checkpoint.tensors["token_embd"]
    heads = [checkpoint.tensors.get("output", embedding), checkpoint.draft and checkpoint.draft.head]
    return all(head is not embedding for head in heads)


def plan_caches(checkpoint: Checkpoint, plan: Plan, options: LoadOptions, free_ram: int) -> Plan:
    """`plan` has all experts on the devices. A drafter in a place of its own keeps them there."""
    if checkpoint.config.moe is None:
        for name in ("expert_cache", "expert_policy"):
            if (value := getattr(options, name)) != "auto":
                raise StrataError(f"{flag_name(name)} {value}: this model has no experts")
        return plan
    policy, automatic = _policy(checkpoint, plan, options.expert_policy), options.expert_cache == "auto"
    cached = {stage.place for stage in plan.stages if not automatic or _is_crowded(plan, stage.device)}
    if not cached:
        return plan
    pools = tuple(pool._replace(cached=pool.place in cached) for pool in plan.pools)
    wishes = {pool.place: _wish(checkpoint, plan, pool, options.expert_cache) for pool in pools if pool.cached}
    plan = dataclasses.replace(plan, pools=pools, expert_policy=policy)
    choices = [plan]
    if automatic and plan.places[0] in cached and _embedding_can_leave(checkpoint):
        choices.insert(0, dataclasses.replace(plan, embedding_on_host=True))
    for choice in choices:
        plan = _with_caches(checkpoint, choice, _grants(checkpoint, choice, wishes))
        if plan.ram <= free_ram:
            return plan
    for choice in choices:
        grants = _grants(checkpoint, choice, wishes)
        in_ram = _with_caches(checkpoint, choice, grants)
        plan = _with_arenas(checkpoint, in_ram, grants, free_ram, is_measured=free_ram != options.ram_limit)
        if plan.ram <= free_ram:
            break
    return plan


def with_more_pages(checkpoint: Checkpoint, plan: Plan, free_ram: int) -> Plan:
    """Where a device has memory left, its pools get pages of their own, up to a full context for every batch slot."""

    def with_frames(frames: int) -> Plan:
        def grown(pool: PoolPlan) -> PoolPlan:
            more = max(0, frames - len(pool.layout.page_starts)) if pool.page_bytes else 0
            return pool._replace(layout=dataclasses.replace(pool.layout, own_pages=pool.layout.own_pages + more))

        return account(checkpoint, dataclasses.replace(plan, pools=tuple(map(grown, plan.pools))))

    def is_too_many(frames: int) -> bool:
        larger = with_frames(frames)
        return larger.ram > free_ram or any(larger.total(name) > budget for name, budget in plan.budgets)

    choices = range(plan.frames, max(plan.frames, plan.shape.slots * plan.context_pages) + 1)
    return with_frames(choices[bisect.bisect_left(choices, True, lo=1, key=is_too_many) - 1])
