"""Makes the memory plan: a pure function of a checkpoint's headers, the options and the devices' capabilities."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from pallas_kernels.attention import PAGE
from pallas_kernels.rows import TILE
from strata_jax.checkpoint import Checkpoint, ModelConfig, Tensor
from strata_jax.errors import StrataError
from strata_jax.model import StateShape
from strata_jax.options import LoadOptions
from strata_jax.placement.accounting import account
from strata_jax.placement.arithmetic import Arithmetic, choose_arithmetic
from strata_jax.placement.devices import Capability
from strata_jax.placement.plan import Place, Plan, StagePlan
from strata_jax.placement.pool_planner import plan_caches, with_more_pages, with_resident_experts
from strata_jax.placement.remedies import advice
from strata_jax.placement.report import format_size
from strata_jax.placement.roles import Roles, assign_roles, needs_worker

_CPU_CONTEXT = 8192  # the most that `auto` gives a CPU, which would need hours for more
_SHORTEST_AUTO_CONTEXT = 4096
_CHUNKS = (4096, 3072, 2048, 1024, 512, 256, 128, 64)
_FAIR_CHUNK = 1024  # `auto` gives up context rather than go below it
_CHUNK_WITHOUT_KERNELS, _CHUNK_FOR_CPU, _CHUNK_IN_WINDOWS = 512, 256, 128
_SNAPSHOTS_OF_A_SLOT = 2  # from which the next turn may start: the end of the prompt, and of the reply
_USEFUL_REUSE_MEMORY = 2 << 30  # even for a small model
_CONTEXTS_IN_RAM, _SNAPSHOTS_OF_A_CONTEXT = 4, 8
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
        cuts = list(options.layer_split) if isinstance(options.layer_split, tuple) else []
    else:
        cuts = []
        for number, share in enumerate(np.cumsum(room)[:-1] / sum(room), 1):
            cuts.append(min(max(round(share * layers), (cuts[-1] if cuts else 0) + 1), layers - (len(room) - number)))
    if any(a >= b for a, b in itertools.pairwise([0, *cuts, layers])):
        given = "auto" if options.layer_split == "auto" else ",".join(map(str, cuts))
        raise StrataError(f"--layer-split {given}: {len(room)} stages need rising layer numbers from 1 to {layers - 1}")
    return cuts


def _split(checkpoint: Checkpoint, plan: Plan, options: LoadOptions, places: Sequence[Place]) -> Plan:
    devices = [each.device for each in places]

    def cut(room: Sequence[float]) -> Plan:
        edges = [0, *_cuts(options, checkpoint.config.layers, room), checkpoint.config.layers]
        stages = tuple(
            StagePlan(place.device, range(*edge), place.in_worker)
            for place, edge in zip(places, itertools.pairwise(edges), strict=True)
        )
        return with_resident_experts(checkpoint, dataclasses.replace(plan, stages=stages))

    even, budgets = cut([1] * len(devices)), dict(plan.budgets)
    if options.layer_split != "auto":
        return even
    all_fits = sum(map(even.total, budgets)) <= sum(budgets.values())  # otherwise expert slots lend the workspace
    for use in even.uses:
        stays_on_device = all_fits or use.what != "experts"
        is_no_layers = use.role in ("drafter", "runtime") or (all_fits and use.what.startswith("workspace"))
        if use.place in budgets and stays_on_device and is_no_layers:
            budgets[use.place] -= use.bytes
    return cut([max(1, budgets[each.name]) / devices.count(each) for each in devices])


def _place_table(checkpoint: Checkpoint, plan: Plan, host_free: int) -> Plan:
    """`auto`: on a GPU with room after all experts, else in RAM with room, else on disk. A CPU reads the disk."""
    first, size = plan.places[0], checkpoint.tensors["per_layer_token_embd"].nbytes
    if first.device.platform == "cpu":
        return plan
    if not plan.pool_at(first).cached and plan.total(first.device.name) + size <= dict(plan.budgets)[first.device.name]:
        return account(checkpoint, dataclasses.replace(plan, ngram_table="device"))
    if plan.total("host") + size <= _HOST_SHARE_FOR_TABLE * host_free:
        return account(checkpoint, dataclasses.replace(plan, ngram_table="host"))
    return plan


def _with_reuse_memory(checkpoint: Checkpoint, plan: Plan, free_ram: int) -> Plan:
    """`auto`: half of the RAM that is left, up to what a few full contexts and their snapshots take."""
    kv_bytes = plan.context_pages * sum(pool.page_bytes for pool in plan.pools)
    of_use = max(_USEFUL_REUSE_MEMORY, _CONTEXTS_IN_RAM * (kv_bytes + _SNAPSHOTS_OF_A_CONTEXT * plan.snapshot_bytes))
    memory = max(plan.reuse_memory, min(of_use, plan.reuse_memory + (free_ram - plan.ram) // 2))
    return account(checkpoint, dataclasses.replace(plan, reuse_memory=memory))


def _free_ram(options: LoadOptions, devices: Sequence[Capability]) -> int:
    host = next(each for each in devices if each.platform == "cpu")
    return host.free_bytes if options.ram_limit is None else min(host.free_bytes, options.ram_limit)


def _shortage(plan: Plan, free_ram: int) -> str | None:
    needs = [(f"the memory of {name}", plan.total(name), budget) for name, budget in plan.budgets]
    short = [
        f"{resource} is short: it would need {format_size(need)} and has {format_size(budget)}"
        for resource, need, budget in [*needs, ("RAM", plan.ram, free_ram)]
        if need > budget
    ]
    return ", and ".join(short) or None


def _arithmetic(
    config: ModelConfig, options: LoadOptions, tensors: Mapping[str, Tensor], device: Capability
) -> Arithmetic:
    # A CPU's own loops round activations to 16 bits, and XLA's float32 product is quicker for a whole chunk.
    prefer_float32 = options.kv == "f32" or not options.invariant
    return choose_arithmetic(config, tensors, device, options.kernels, prefer_float32=prefer_float32)


def _sized_plan(
    checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Capability], context: int, chunk: int
) -> Plan:
    """For that context and chunk, the one that fits, or else comes nearest."""
    config, draft = checkpoint.config, checkpoint.draft
    roles = assign_roles(options, devices, draft is not None)
    if options.spec < 2:
        roles = dataclasses.replace(roles, drafter=None)
    choose = functools.partial(_arithmetic, config, options)
    arithmetic = choose(checkpoint.tensors, roles.stages[0])
    draft_arithmetic = None
    if draft and roles.drafter:  # judged with the trunk, so that both hold a shared head in one form
        both = {**checkpoint.tensors, **draft.tensors}
        draft_arithmetic = choose(both, roles.drafter)
        if (
            draft_arithmetic.implementation == arithmetic.implementation
            and roles.drafter.platform == roles.stages[0].platform
        ):
            draft_arithmetic = arithmetic
    # XLA's own products are only known to round alike at one shape, so without kernels slots take turns in one tile.
    on_kernels = arithmetic.implementation != "reference"
    rows = options.batch * max(1, options.spec) if options.batch_mtp and on_kernels else TILE
    in_worker = functools.partial(needs_worker, devices=devices, choice=options.device_processes)
    places = [Place(each, in_worker(each, first_stage=not i)) for i, each in enumerate(roles.stages)]
    plan = Plan(
        stages=(),
        arithmetic=arithmetic,
        draft_device=roles.drafter,
        draft_arithmetic=draft_arithmetic,
        joint_norm=options.mtp_joint_norm,
        shape=StateShape(options.batch, math.ceil((context + 2 * TILE) / PAGE) * PAGE, options.kv),
        max_context=context,
        chunk=math.ceil(chunk / TILE) * TILE,
        window_rows=math.ceil(rows / TILE) * TILE,
        ngram_table=None if not config.ngram else "disk" if options.ngram_table == "auto" else options.ngram_table,
        invariant=options.invariant,
        picture_tokens=min(options.image_max_tokens, context) if checkpoint.encoder else 0,
        reuse=options.reuse,
        budgets=tuple(_budgets(options, roles, devices).items()),
        draft_in_worker=roles.drafter is not None and in_worker(roles.drafter, first_stage=False),
    )
    plan = _split(checkpoint, plan, options, places)
    if options.reuse:
        least = _SNAPSHOTS_OF_A_SLOT * options.batch * plan.snapshot_bytes
        memory = options.reuse_memory if isinstance(options.reuse_memory, int) else least
        plan = dataclasses.replace(plan, reuse_memory=memory)
    return plan_caches(checkpoint, plan, options, _free_ram(options, devices))


def _contexts(checkpoint: Checkpoint, options: LoadOptions, main: Capability) -> list[int]:
    """The ones to try, the longest first: the model's limit, and then powers of two."""
    if isinstance(options.max_context, int):
        return [options.max_context]
    limit = checkpoint.config.context_length
    longest = min(limit, _CPU_CONTEXT) if main.platform == "cpu" else limit
    powers = (1 << bits for bits in reversed(range((longest - 1).bit_length())))
    return [longest, *(each for each in powers if each >= _SHORTEST_AUTO_CONTEXT)]


def _chunks(checkpoint: Checkpoint, options: LoadOptions, main: Capability) -> list[int]:
    """The ones to try, the largest first."""
    if isinstance(options.prefill, int):
        return [options.prefill]
    arithmetic = _arithmetic(checkpoint.config, options, checkpoint.tensors, main)
    if arithmetic.implementation != "reference":
        largest = _CHUNKS[0]
    elif options.invariant:
        largest = _CHUNK_FOR_CPU if arithmetic.for_cpu else _CHUNK_IN_WINDOWS
    else:
        largest = _CHUNK_WITHOUT_KERNELS
    return [each for each in _CHUNKS if each <= largest]


def _levels(plan: Plan) -> list[int]:
    """For each pool, how many of the device, RAM and the disk its experts need."""
    return [1 + pool.cached + bool(pool.arena) for pool in plan.pools]


def _fitted_plan(checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Capability]) -> Plan:
    """With the longest context that leaves room for a fair chunk, and then the largest chunk. Or else the leanest."""
    main, free_ram = assign_roles(options, devices, checkpoint.draft is not None).stages[0], _free_ram(options, devices)
    contexts, chunks = _contexts(checkpoint, options, main), _chunks(checkpoint, options, main)
    fair = next((each for each in chunks if each <= _FAIR_CHUNK), chunks[-1])
    sized = functools.partial(_sized_plan, checkpoint, options, devices)
    tries = [(context, fair) for context in contexts] + [(contexts[-1], chunk) for chunk in chunks if chunk < fair]
    for context, chunk in tries:
        if not _shortage(plan := sized(context, chunk), free_ram):
            break
    else:
        return plan
    for larger in (sized(context, each) for each in chunks if each > chunk == fair):
        if not _shortage(larger, free_ram) and _levels(larger) == _levels(plan):
            return larger
    return plan


def _spread_plan(checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Capability]) -> Plan:
    """Unless a flag places the roles, further cards of the first one's kind join while that helps its experts."""
    plan, free_ram = _fitted_plan(checkpoint, options, devices), _free_ram(options, devices)
    placing_flags = options.layer_split, options.split_device, options.draft_device, options.auto_roles or None
    main, joined = plan.stages[0].device, list[str]()
    if main.platform != "gpu" or any(each is not None for each in placing_flags) or options.expert_cache != "auto":
        return plan

    def worth(plan: Plan) -> tuple[bool, int, int]:
        return (
            not _shortage(plan, free_ram),
            plan.max_context,
            plan.expert_slots if plan.has_expert_cache else sys.maxsize,
        )

    unused = []
    for card in (each for each in devices if each.platform == "gpu" and each != main):
        if not plan.has_expert_cache and not _shortage(plan, free_ram):
            break
        if card.kind == main.kind and len(options.vram_limit or ()) in (0, 1, *range(card.index + 1, len(devices) + 1)):
            split = dataclasses.replace(options, layer_split="auto", split_device=(*joined, card.name))
            wider = _fitted_plan(checkpoint, split, devices) if len(joined) + 2 <= checkpoint.config.layers else plan
            if worth(wider) > worth(plan) and worth(wider)[0]:
                plan, joined = wider, [*joined, card.name]
                continue
        unused.append(card)
    return dataclasses.replace(plan, notes=tuple(_note_on_unused(card, main) for card in unused))


def _note_on_unused(card: Capability, main: Capability) -> str:
    if card.kind == main.kind:
        return f"{card.name} is not used, as a split would not fit or gain nothing; --layer-split auto asks for one"
    flags = f"--layer-split auto --split-device {card.index} gives it layers, and " if card.kernels else ""
    return f"{card.name} ({card.kind}) is of another kind and not used; {flags}--draft-device {card.index} the drafter"


def make_plan(checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Capability]) -> Plan:
    """Counts, on each device, one full context, the largest prompt chunk and the drafter."""

    def fits(changed: LoadOptions) -> bool:
        try:
            return _shortage(_spread_plan(checkpoint, changed, devices), _free_ram(changed, devices)) is None
        except StrataError:  # the change contradicts another flag
            return False

    plan, free_ram = _spread_plan(checkpoint, options, devices), _free_ram(options, devices)
    if shortage := _shortage(plan, free_ram):
        remedy = ". ".join([advice(options, plan.chunk, plan.max_context, fits), *plan.notes])
        raise StrataError(f"the model does not fit: {shortage}. {remedy}.\n{plan}")
    plan = with_more_pages(checkpoint, plan, free_ram)
    if checkpoint.config.ngram and options.ngram_table == "auto":
        plan = _place_table(checkpoint, plan, free_ram)
    return _with_reuse_memory(checkpoint, plan, free_ram) if options.reuse and options.reuse_memory == "auto" else plan
