"""Makes the memory plan: a pure function of a checkpoint's headers, the options and the devices' capabilities."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Sequence

import numpy as np

from pallas_kernels.attention import CAPACITY_STEP
from pallas_kernels.rows import TILE
from strata_jax.checkpoint import Checkpoint
from strata_jax.errors import StrataError
from strata_jax.model import StateShape
from strata_jax.options import LoadOptions
from strata_jax.placement.accounting import account
from strata_jax.placement.cache_planner import plan_caches
from strata_jax.placement.devices import Capability
from strata_jax.placement.plan import Location, Plan, StagePlan
from strata_jax.placement.remedies import advice
from strata_jax.placement.report import format_size
from strata_jax.placement.roles import Roles, assign_roles, choose_arithmetic, needs_worker

_DEFAULT_CONTEXT = 4096
_HOST_SHARE_FOR_TABLE = 0.8  # of the free RAM, for the table and the experts together


def _budgets(options: LoadOptions, roles: Roles, devices: Sequence[Capability]) -> dict[str, int]:
    used = list(dict.fromkeys([*roles.stages, *([roles.drafter] if roles.drafter else [])]))
    limits = options.vram_limit or (sys.maxsize,)
    if len(limits) == 1:
        by_device = {each: limits[0] for each in used if each.platform == used[0].platform}
    else:
        by_device = dict(zip(devices, limits, strict=False))
        if len(limits) > len(devices) or any(
            each not in by_device for each in used if each.platform == devices[0].platform
        ):
            names = ", ".join(each.name for each in devices)
            raise StrataError(
                f"--vram-limit has {len(limits)} values; give one, or one for each device in the order {names}"
            )
    return {each.name: min(each.free_bytes, by_device.get(each, each.free_bytes)) for each in used}


def _cuts(options: LoadOptions, layers: int, room: Sequence[float]) -> list[int]:
    """`auto` gives each stage layers in proportion to its room, so that all keep about the same share of experts."""
    if options.layer_split != "auto":
        cuts = list(options.layer_split or ())
    else:
        cuts = []
        for number, share in enumerate(np.cumsum(room)[:-1] / sum(room), 1):
            cuts.append(min(max(round(share * layers), (cuts[-1] if cuts else 0) + 1), layers - (len(room) - number)))
    if any(a >= b for a, b in itertools.pairwise([0, *cuts, layers])):
        given = "auto" if options.layer_split == "auto" else ",".join(map(str, cuts))
        raise StrataError(f"--layer-split {given}: {len(room)} stages need rising layer numbers from 1 to {layers - 1}")
    return cuts


def _split(checkpoint: Checkpoint, plan: Plan, options: LoadOptions, locations: Sequence[Location]) -> Plan:
    devices = [each.device for each in locations]

    def cut(room: Sequence[float]) -> Plan:
        edges = [0, *_cuts(options, checkpoint.config.layers, room), checkpoint.config.layers]
        stages = tuple(
            StagePlan(location.device, range(*edge), in_worker=location.in_worker)
            for location, edge in zip(locations, itertools.pairwise(edges), strict=True)
        )
        return account(checkpoint, dataclasses.replace(plan, stages=stages))

    even, budgets = cut([1] * len(devices)), dict(plan.budgets)
    if options.layer_split != "auto":
        return even
    all_fits = sum(map(even.total, budgets)) <= sum(budgets.values())  # otherwise expert slots lend the workspace
    for use in even.uses:
        if use.role in ("drafter", "runtime") or (all_fits and use.what.startswith("workspace")):
            budgets[use.place] -= use.bytes
    return cut([max(1, budgets[each.name]) / devices.count(each) for each in devices])


def _place_table(checkpoint: Checkpoint, plan: Plan, host_free: int) -> Plan:
    """`auto`: on a GPU with room after all experts, else in RAM with room, else on disk. A CPU reads the disk."""
    first, size = plan.stages[0], checkpoint.tensors["per_layer_token_embd"].nbytes
    if first.device.platform == "cpu":
        return plan
    if first.cache_slots is None and plan.total(first.device.name) + size <= dict(plan.budgets)[first.device.name]:
        return account(checkpoint, dataclasses.replace(plan, ngram_table="device"))
    if plan.total("host") + size <= _HOST_SHARE_FOR_TABLE * host_free:
        return account(checkpoint, dataclasses.replace(plan, ngram_table="host"))
    return plan


def _free_ram(options: LoadOptions, devices: Sequence[Capability]) -> int:
    host = next(each for each in devices if each.platform == "cpu")
    return host.free_bytes if options.ram_limit is None else min(host.free_bytes, options.ram_limit)


def _shortage(plan: Plan, free_ram: int) -> str | None:
    needs = [*((place, plan.total(place), budget) for place, budget in plan.budgets), ("host", plan.ram, free_ram)]
    for place, need, budget in needs:
        if need > budget:
            return f"{place} would need {format_size(need)} and has {format_size(budget)}"
    return None


def _leanest_plan(checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Capability]) -> Plan:
    """The one that fits, or else comes nearest."""
    config, draft = checkpoint.config, checkpoint.draft
    roles = assign_roles(options, devices, draft is not None)
    if options.spec < 2:
        roles = dataclasses.replace(roles, drafter=None)
    arithmetic = choose_arithmetic(config, checkpoint.tensors, roles.stages[0], options.kernels)
    draft_arithmetic = None
    if draft and roles.drafter:  # judged with the trunk, so that both hold a shared head in one form
        both = {**checkpoint.tensors, **draft.tensors}
        draft_arithmetic = choose_arithmetic(config, both, roles.drafter, options.kernels)
        if (
            draft_arithmetic.implementation == arithmetic.implementation
            and roles.drafter.platform == roles.stages[0].platform
        ):
            draft_arithmetic = arithmetic
    on_kernels = arithmetic.implementation != "reference"
    context = options.max_context or min(_DEFAULT_CONTEXT, config.context_length)
    chunk = options.prefill if isinstance(options.prefill, int) else 4096 if on_kernels else 512
    if options.invariant and not on_kernels:
        chunk = TILE
    # XLA's own products are only known to round alike at one shape, so without kernels slots take turns in one tile.
    rows = options.batch * max(1, options.spec) if options.batch_mtp and on_kernels else TILE
    in_worker = functools.partial(needs_worker, devices=devices, choice=options.device_processes)
    locations = [Location(each, in_worker(each, first_stage=not i)) for i, each in enumerate(roles.stages)]
    plan = Plan(
        stages=(),
        arithmetic=arithmetic,
        draft_device=roles.drafter,
        draft_arithmetic=draft_arithmetic,
        joint_norm=options.mtp_joint_norm,
        shape=StateShape(options.batch, math.ceil((context + 2 * TILE) / CAPACITY_STEP) * CAPACITY_STEP, options.kv),
        max_context=context,
        chunk=math.ceil(chunk / TILE) * TILE,
        window_rows=math.ceil(rows / TILE) * TILE,
        ngram_table=None if not config.ngram else "disk" if options.ngram_table == "auto" else options.ngram_table,
        invariant=options.invariant,
        reuse=options.reuse,
        reuse_memory=options.reuse_memory if options.reuse else 0,
        budgets=tuple(_budgets(options, roles, devices).items()),
        draft_in_worker=roles.drafter is not None and in_worker(roles.drafter, first_stage=False),
    )
    free_ram = _free_ram(options, devices)
    plan = plan_caches(checkpoint, _split(checkpoint, plan, options, locations), options, free_ram)
    return _place_table(checkpoint, plan, free_ram) if config.ngram and options.ngram_table == "auto" else plan


def make_plan(checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Capability]) -> Plan:
    """Counts, on each device, the full context of all slots, the largest prompt chunk and the drafter."""

    def fits(changed: LoadOptions) -> bool:
        try:
            return _shortage(_leanest_plan(checkpoint, changed, devices), _free_ram(changed, devices)) is None
        except StrataError:  # the change contradicts another flag
            return False

    plan = _leanest_plan(checkpoint, options, devices)
    if shortage := _shortage(plan, _free_ram(options, devices)):
        remedy = advice(options, plan.chunk, plan.max_context, fits)
        raise StrataError(f"the model does not fit: {shortage}. {remedy}.\n{plan}")
    return plan
