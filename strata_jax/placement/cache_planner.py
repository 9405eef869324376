"""Decides which stages get an expert cache, how large, and what then stays in host RAM."""

import dataclasses
import math

from pallas_kernels.expert_cache import Policy
from strata_jax.checkpoint import Checkpoint
from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions, flag_name
from strata_jax.placement.accounting import account, chunk_workspace
from strata_jax.placement.cache_sizing import CacheSizing
from strata_jax.placement.devices import Capability
from strata_jax.placement.expert_policies import DEFAULT, POLICIES, check_policy
from strata_jax.placement.plan import Location, Plan, stage_sketch

type Sizings = dict[int, CacheSizing]  # by stage, for those that have a cache


def _is_crowded(plan: Plan, device: Capability) -> bool:
    budget = dict(plan.budgets)[device.name]
    limited = device.platform != "cpu" or budget < device.free_bytes  # a CPU's memory is the host's
    return limited and plan.total(device.name) > budget


def _wishes(checkpoint: Checkpoint, plan: Plan, wanted: int | str) -> Sizings:
    """With the room that each cache would like: a slot for every expert, or `wanted` slots of the largest size."""
    moe, wishes = checkpoint.config.moe, {}
    assert moe is not None
    least = min(moe.experts, plan.window_rows * moe.used)
    if isinstance(wanted, int) and wanted < least:
        need = f"one window of {plan.window_rows} rows needs a minimum of {least} slots"
        raise StrataError(f"--expert-cache {wanted} is too small: {need}")
    for number, stage in enumerate(plan.stages):
        if wanted == "auto" and not _is_crowded(plan, stage.device):
            continue
        words = tuple(layer.ffn.experts.data.shape[1] for layer in stage_sketch(checkpoint, plan, stage).layers)
        sizing = CacheSizing(words if wanted == "auto" else (max(words),) * len(words), moe.experts, least)
        room = min(sizing.all_bytes, 4 * wanted * max(words)) if isinstance(wanted, int) else sizing.all_bytes
        wishes[number] = dataclasses.replace(sizing, room=room)
    return wishes


def _with_caches(checkpoint: Checkpoint, plan: Plan, sizings: Sizings, fixed_share: float = 0) -> Plan:
    """`fixed_share` is of the most experts that each cache could keep for good."""
    stages = list(plan.stages)
    for number, sizing in sizings.items():
        fixed = math.ceil(fixed_share * sizing.most_fixed)
        stages[number] = stages[number]._replace(cache=sizing.lay_out(fixed), fixed_experts=fixed)
    return account(checkpoint, dataclasses.replace(plan, stages=tuple(stages)))


def _grants(checkpoint: Checkpoint, plan: Plan, wishes: Sizings, *, may_shrink: bool) -> Sizings:
    """On a device that cannot hold its wishes, the caches lend the prompts' workspace, and share what is left."""
    wished, grants = _with_caches(checkpoint, plan, wishes), dict(wishes)
    for place, budget in plan.budgets:
        if wished.total(place) <= budget:
            continue
        own = {number: wish for number, wish in wishes.items() if plan.stages[number].device.name == place}
        by_location: dict[Location, list[int]] = {}
        for number in own:
            by_location.setdefault(plan.locations[number], []).append(number)
        needs = {location: chunk_workspace(checkpoint.config, wished, location) for location in by_location}
        wanted = sum(wish.room for wish in own.values())
        room = budget - wished.total(place) + wanted + sum(needs.values())
        for location, numbers in by_location.items():
            for number in numbers:
                wish = wishes[number]
                grants[number] = dataclasses.replace(
                    wish,
                    room=min(wish.room, room * wish.room // wanted) if may_shrink else wish.room,
                    borrowed=math.ceil(needs[location] * wish.room / sum(wishes[each].room for each in numbers)),
                )
    return grants


def _policy(checkpoint: Checkpoint, plan: Plan, options: LoadOptions) -> Policy:
    choice = options.expert_policy
    if choice == "auto":  # a number of slots has always meant the cache that an LRU replay predicts
        return POLICIES[DEFAULT if options.expert_cache == "auto" else "lru"]
    if isinstance(choice, str):
        return POLICIES[choice]
    assert checkpoint.config.moe is not None
    in_worker = any(location.in_worker for location in plan.locations)
    check_policy(choice, checkpoint.config.layers, checkpoint.config.moe.experts, in_worker=in_worker)
    return choice


def _embedding_can_leave(checkpoint: Checkpoint) -> bool:
    """Not if it is also the output matrix, which every step reads whole."""
    embedding = checkpoint.tensors["token_embd"]
    heads = [checkpoint.tensors.get("output", embedding), checkpoint.draft and checkpoint.draft.head]
    return all(head is not embedding for head in heads)


def plan_caches(checkpoint: Checkpoint, plan: Plan, options: LoadOptions, free_ram: int) -> Plan:
    """`plan` has all experts on the devices."""
    if checkpoint.config.moe is None:
        for name in ("expert_cache", "expert_policy"):
            if (value := getattr(options, name)) != "auto":
                raise StrataError(f"{flag_name(name)} {value}: this model has no experts")
        return plan
    policy, automatic = _policy(checkpoint, plan, options), options.expert_cache == "auto"
    wishes = _wishes(checkpoint, plan, options.expert_cache)
    if not wishes:
        return plan
    plan = dataclasses.replace(plan, expert_policy=policy)
    if automatic and 0 in wishes and _embedding_can_leave(checkpoint):
        leaner = dataclasses.replace(plan, embedding_on_host=True)
        leaner = _with_caches(checkpoint, leaner, _grants(checkpoint, leaner, wishes, may_shrink=True))
        if leaner.ram <= free_ram:
            return leaner
    grants = _grants(checkpoint, plan, wishes, may_shrink=automatic)
    plan = _with_caches(checkpoint, plan, grants)
    if plan.ram <= free_ram:
        return plan
    can_save = plan.ram - _with_caches(checkpoint, plan, grants, fixed_share=1).ram
    return _with_caches(checkpoint, plan, grants, min(1, (plan.ram - free_ram) / can_save)) if can_save else plan
