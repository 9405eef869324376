"""The memory plan: a pure function of a checkpoint's headers, the options and the devices' capabilities."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.attention import CAPACITY_STEP
from pallas_kernels.rows import TILE
from strata_jax.checkpoint import Checkpoint
from strata_jax.errors import StrataError
from strata_jax.model import Decoder, DraftHead, Source, StateShape
from strata_jax.model.weights import distinct, raw_rows
from strata_jax.options import LoadOptions
from strata_jax.placement import workspace
from strata_jax.placement.devices import Capability
from strata_jax.placement.report import Use, format_size, html_table, text_table
from strata_jax.placement.roles import Arithmetic, Roles, assign_roles, choose_arithmetic, needs_worker

_DEFAULT_CONTEXT = 4096
_HOST_SHARE_FOR_TABLE = 0.8  # of the free RAM, for the table and the experts together


class Location(NamedTuple):
    """Roles with one location share a process, and so their weights and workspace."""

    device: Capability
    in_worker: bool


class StagePlan(NamedTuple):
    device: Capability
    layers: range
    cache_slots: int | None = None  # None: its experts are all on the device
    in_worker: bool = False  # in a process of its own


@dataclass(frozen=True)
class Plan:
    """Where everything goes. `str` gives a table, and so does a notebook."""

    stages: tuple[StagePlan, ...]
    arithmetic: Arithmetic
    draft_device: Capability | None
    draft_arithmetic: Arithmetic | None
    joint_norm: bool
    shape: StateShape
    max_context: int
    chunk: int
    window_rows: int  # in the largest launch
    ngram_table: str | None
    reuse: bool
    expert_slots: int = 0  # over all stages, resident experts included
    uses: tuple[Use, ...] = ()
    budgets: tuple[tuple[str, int], ...] = ()
    draft_in_worker: bool = False

    @property
    def locations(self) -> list[Location]:
        """Of each stage, and then of the drafter if there is one."""
        drafter = [Location(self.draft_device, self.draft_in_worker)] if self.draft_device else []
        return [Location(stage.device, stage.in_worker) for stage in self.stages] + drafter

    def total(self, place: str) -> int:
        return sum(use.bytes for use in self.uses if use.place == place)

    def __str__(self) -> str:
        return text_table(self.uses, dict(self.budgets))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html_table(self.uses, dict(self.budgets))


def stage_module(checkpoint: Checkpoint, plan: Plan, stage: StagePlan) -> Decoder:
    source = Source(checkpoint.tensors, plan.arithmetic.implementation, plan.arithmetic.widen)
    held = plan.ngram_table in ("device", "host")
    table = raw_rows(checkpoint.tensors["per_layer_token_embd"], plan.ngram_table == "host") if held else None
    return Decoder(checkpoint.config, source, stage.layers, cached=stage.cache_slots is not None, table=table)


def draft_module(checkpoint: Checkpoint, plan: Plan) -> DraftHead:
    assert checkpoint.draft is not None and plan.draft_arithmetic is not None
    source = Source(checkpoint.draft.tensors, plan.draft_arithmetic.implementation, plan.draft_arithmetic.widen)
    return DraftHead(checkpoint.config, checkpoint.draft, source, plan.joint_norm)


def slot_bytes(decoder: Decoder) -> int:
    """A slot holds the stage's largest expert."""
    return 4 * max(layer.ffn.experts.data.shape[1] for layer in decoder.layers)


def _state_bytes(layers: Sequence[Any], shape: StateShape) -> int:
    states = jax.eval_shape(lambda: [layer.empty_state(shape) for layer in layers])
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(states))


def _account(checkpoint: Checkpoint, plan: Plan) -> Plan:
    """Fill in what the plan uses, by device and role."""
    uses: list[Use] = []
    counted: set[tuple[Location, Any]] = set()  # a head or an embedding that two roles share is held once

    def weights(location: Location, role: str, what: str, tree: Any) -> None:
        for each in distinct(tree):
            if (location, each.key) not in counted:
                counted.add((location, each.key))
                uses.append(Use("host" if each.on_host else location.device.name, role, what, each.nbytes))

    config, locations, slots = checkpoint.config, plan.locations, 0
    for number, stage in enumerate(plan.stages):
        place, decoder = stage.device.name, stage_module(checkpoint, plan, stage)
        role = f"stage {number + 1}, layers {stage.layers[0]}-{stage.layers[-1]}" if len(plan.stages) > 1 else "main"
        weights(locations[number], role, "n-gram table", decoder.embedding and decoder.embedding.table)
        weights(locations[number], role, "experts", [layer.ffn.experts for layer in decoder.layers])
        weights(locations[number], role, "dense weights", decoder)
        held = f"state for {plan.shape.slots} x {plan.max_context} tokens"
        uses.append(Use(place, role, held, _state_bytes(decoder.layers, plan.shape)))
        recurrent = [layer for i, layer in zip(stage.layers, decoder.layers, strict=True) if config.recurrent[i]]
        if plan.reuse and recurrent:  # the newest stays until the next is taken
            uses.append(Use(place, role, "one checkpoint", _state_bytes(recurrent, plan.shape._replace(slots=1))))
        if stage.cache_slots is not None:
            uses.append(
                Use(place, role, f"expert cache, {stage.cache_slots} slots", stage.cache_slots * slot_bytes(decoder))
            )
        slots += stage.cache_slots or (len(stage.layers) * config.moe.experts if config.moe else 0)
        if locations[number] not in locations[:number]:
            staged = config.moe.experts * slot_bytes(decoder) if config.moe and stage.cache_slots is not None else 0
            needed = workspace.for_model(config, plan.chunk, plan.window_rows, plan.shape.capacity) + staged
            uses.append(Use(place, role, f"workspace for chunks of {plan.chunk}", needed))
    if plan.draft_device:
        place, head = plan.draft_device.name, draft_module(checkpoint, plan)
        weights(locations[-1], "drafter", "weights", head)
        uses.append(Use(place, "drafter", "state", _state_bytes([head.layer], plan.shape)))
        if locations[-1] not in locations[:-1]:
            uses.append(Use(place, "drafter", "workspace", workspace.for_drafter(config, plan.chunk, plan.window_rows)))
    uses += [
        Use(each.device.name, "runtime", "CUDA context and programs", workspace.GPU_RUNTIME)
        for each in dict.fromkeys(locations)
        if each.device.platform == "gpu"
    ]
    return dataclasses.replace(plan, uses=tuple(uses), expert_slots=slots)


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
        return _account(checkpoint, dataclasses.replace(plan, stages=stages))

    even, budgets = cut([1] * len(devices)), dict(plan.budgets)
    if options.layer_split != "auto":
        return even
    for use in even.uses:
        if use.role in ("drafter", "runtime") or use.what.startswith("workspace"):
            budgets[use.place] -= use.bytes
    return cut([max(1, budgets[each.name]) / devices.count(each) for each in devices])


def _size_caches(checkpoint: Checkpoint, plan: Plan, wanted: int | str) -> Plan:
    moe, budgets = checkpoint.config.moe, dict(plan.budgets)
    if moe is None:
        if wanted != "auto":
            raise StrataError(f"--expert-cache {wanted}: this model has no experts")
        return plan
    least = min(moe.experts, plan.window_rows * moe.used)
    if isinstance(wanted, int) and wanted < least:
        need = f"one window of {plan.window_rows} rows needs a minimum of {least} slots"
        raise StrataError(f"--expert-cache {wanted} is too small: {need}")

    def with_slots(counts: Sequence[int | None]) -> Plan:
        stages = tuple(
            stage._replace(cache_slots=count and min(count, len(stage.layers) * moe.experts))
            for stage, count in zip(plan.stages, counts, strict=True)
        )
        return _account(checkpoint, dataclasses.replace(plan, stages=stages))

    if isinstance(wanted, int):
        return with_slots([wanted] * len(plan.stages))

    def cache_helps(device: Capability) -> bool:
        limited = device.platform != "cpu" or budgets[device.name] < device.free_bytes  # a CPU's memory is the host's
        return limited and plan.total(device.name) > budgets[device.name]

    crowded = [stage.device for stage in plan.stages if cache_helps(stage.device)]
    if not crowded:
        return plan
    smallest = with_slots([least if stage.device in crowded else None for stage in plan.stages])

    def affordable(stage: StagePlan) -> int:
        spare = max(0, budgets[stage.device.name] - smallest.total(stage.device.name)) // crowded.count(stage.device)
        return least + spare // slot_bytes(stage_module(checkpoint, plan, stage))

    return with_slots([affordable(stage) if stage.device in crowded else None for stage in plan.stages])


def _place_table(checkpoint: Checkpoint, plan: Plan, host_free: int) -> Plan:
    """`auto`: on a GPU with room after all experts, else in RAM with room, else on disk. A CPU reads the disk."""
    first, size = plan.stages[0], checkpoint.tensors["per_layer_token_embd"].nbytes
    if first.device.platform == "cpu":
        return plan
    if first.cache_slots is None and plan.total(first.device.name) + size <= dict(plan.budgets)[first.device.name]:
        return _account(checkpoint, dataclasses.replace(plan, ngram_table="device"))
    if plan.total("host") + size <= _HOST_SHARE_FOR_TABLE * host_free:
        return _account(checkpoint, dataclasses.replace(plan, ngram_table="host"))
    return plan


def _refuse_overflow(plan: Plan, options: LoadOptions, free_ram: int) -> None:
    needs = {place: plan.total(place) for place, _ in plan.budgets}
    needs["host"] = plan.total("host") + sum(size for place, size in needs.items() if place.startswith("cpu"))
    for place, budget in (*plan.budgets, ("host", free_ram)):
        if needs[place] <= budget:
            continue
        remedies = {
            "--expert-cache auto": options.expert_cache != "auto" and place != "host",
            "--ngram-table disk": plan.ngram_table == ("host" if place == "host" else "device"),
            "a smaller --max-context, --prefill or --batch, --kv int8, --layer-split": place != "host",
            "--draft-device or --spec 1": plan.draft_device is not None and plan.draft_device.name == place,
            "a higher --vram-limit": options.vram_limit is not None and place != "host",
            "a higher --ram-limit": budget == options.ram_limit and place == "host",
            "closing other programs": budget != options.ram_limit and place == "host",
            "a smaller quantisation": True,
        }
        raise StrataError(
            f"the model does not fit: {place} would need {format_size(needs[place])} and has {format_size(budget)}. "
            f"Try {', '.join(name for name, helps in remedies.items() if helps)}.\n{plan}"
        )


def make_plan(checkpoint: Checkpoint, options: LoadOptions, devices: Sequence[Capability]) -> Plan:
    """Counts, on each device, the full context of all slots, the largest prompt chunk and the drafter."""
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
        reuse=options.reuse,
        budgets=tuple(_budgets(options, roles, devices).items()),
        draft_in_worker=roles.drafter is not None and in_worker(roles.drafter, first_stage=False),
    )
    plan = _size_caches(checkpoint, _split(checkpoint, plan, options, locations), options.expert_cache)
    host = next(each for each in devices if each.platform == "cpu")
    free_ram = host.free_bytes if options.ram_limit is None else min(host.free_bytes, options.ram_limit)
    if config.ngram and options.ngram_table == "auto":
        plan = _place_table(checkpoint, plan, free_ram)
    _refuse_overflow(plan, options, free_ram)
    return plan
