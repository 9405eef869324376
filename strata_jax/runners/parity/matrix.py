"""Which variants a rig and a model allow."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from strata_jax import StrataError
from strata_jax.engine import loading
from strata_jax.options import LoadOptions
from strata_jax.placement.devices import Capability, survey
from strata_jax.runners.parity.runs import Variant, Workload
from strata_jax.sizes import format_size

_PLAIN = {"spec": 1, "suffix_draft": 0}
_STEPWISE = {"draft_chain_batch": False}  # Strata's default, which V0 to V3 keep


@dataclass(frozen=True)
class Rig:
    model: str
    devices: Sequence[Capability]
    layers: int
    has_head: bool
    slots: int  # of V0; 0 for a model without experts
    least_slots: int

    def __str__(self) -> str:
        devices = ", ".join(f"{each.name} ({each.kind}, {format_size(each.total_bytes)})" for each in self.devices)
        return f"{self.model}, jax {jax.__version__}. Devices: {devices}."


class Skipped(NamedTuple):
    name: str
    reason: str


def detect_rig(workload: Workload) -> Rig:
    """Reads headers only. A model or a flag that no variant could use is refused here."""
    options = LoadOptions.of(**workload.load)
    checkpoint = loading.open_model(workload.model, options)
    plan, config = loading.plan_for(checkpoint, options), checkpoint.config
    if workload.prompt_tokens + workload.max_new > plan.max_context:
        raise StrataError(f"--prompt-tokens and --max-new together pass the context of {plan.max_context} tokens")
    least = min(config.moe.experts, plan.window_rows * config.moe.used) if config.moe else 0
    return Rig(checkpoint.name, survey(), config.layers, plan.draft_device is not None, plan.expert_slots, least)


def _unless(reason: str | None, *variants: Variant) -> Sequence[Variant | Skipped]:
    return [Skipped(each.name, reason) for each in variants] if reason else variants


def _needs(count: int, devices: Sequence[Capability]) -> str | None:
    return f"needs {count} {devices[0].platform} devices" if len(devices) < count else None


def _roles(rig: Rig, peers: Sequence[Capability]) -> Iterator[Variant | Skipped]:
    """Beside a lone GPU the drafter goes to the CPU. The model cannot, as a CPU rounds differently."""
    first, second = rig.devices[0], rig.devices[:2][-1]
    headless = None if rig.has_head else "needs a draft head"
    apart, paired = headless or _needs(2, rig.devices), headless or _needs(2, peers)
    moved = {"main_device": first.name, "draft_device": second.name}
    swapped = {"main_device": second.name, "draft_device": first.name}
    parallel = {"draft_prefill_parallel": True}
    yield from _unless(apart, Variant("V1", moved | _STEPWISE))
    baseline = "plain"
    if not paired and second.kind != first.kind:  # the promise holds for one kind of main device
        baseline = "plain-second"
        yield Variant(baseline, _PLAIN | {"main_device": second.name}, baseline)
    yield from _unless(paired, Variant("V2", swapped | _STEPWISE, baseline))
    yield from _unless(
        apart, Variant("V3", moved | parallel | _STEPWISE), Variant("V4", moved), Variant("V5", moved | parallel)
    )
    yield from _unless(paired, Variant("V6", {"auto_roles": True} | _STEPWISE))
    yield from _unless(headless, Variant("V7", {}))
    fixed = Variant("V1f", moved | _STEPWISE | {"expert_cache": rig.slots})
    yield from _unless(apart or (None if rig.slots else "needs experts"), fixed)


def _split(name: str, layers: int, devices: Sequence[Capability], **more: int | str) -> Variant:
    cuts = ",".join(str(layers * stage // len(devices)) for stage in range(1, len(devices)))
    return Variant(name, {"layer_split": cuts, "split_device": ",".join(each.name for each in devices[1:]), **more})


def _splits(rig: Rig, peers: Sequence[Capability]) -> Iterator[Variant | Skipped]:
    def too_short(stages: int) -> str | None:
        return f"needs {stages} layers" if rig.layers < stages else None

    yield from _unless(too_short(2), _split("split-same", rig.layers, [peers[0]] * 2))
    for stages in (2, 3):
        reason = too_short(stages) or _needs(stages, peers)
        yield from _unless(reason, _split(f"split-{stages}", rig.layers, peers[:stages]))
    smallest = _split("split-cache", rig.layers, [*peers, *peers][:2], expert_cache=rig.least_slots)
    yield from _unless(too_short(2) or (None if rig.slots else "needs experts"), smallest)


def _workers(rig: Rig, peers: Sequence[Capability]) -> Iterator[Variant | Skipped]:
    """On a lone device, its two processes take turns."""
    always, pair = {"device_processes": "always"}, [*peers, *peers][:2]
    headless, too_short = None if rig.has_head else "needs a draft head", "needs 2 layers" if rig.layers < 2 else None
    yield from _unless(headless, Variant("worker-drafter", always | {"draft_device": pair[1].name}))
    yield from _unless(headless or _needs(2, peers), Variant("worker-auto-roles", always | {"auto_roles": True}))
    yield from _unless(too_short, _split("worker-split", rig.layers, pair, **always))
    cached = _split("worker-split-cache", rig.layers, pair, **always, expert_cache=rig.least_slots)
    yield from _unless(too_short or (None if rig.slots else "needs experts"), cached)


def _slots(size: str, rig: Rig) -> int:
    if size == "min":
        return rig.least_slots
    match = re.fullmatch(r"(\d+)(%?)", size)
    if not match:
        raise StrataError(f"--cache-sizes takes min, numbers of slots and shares such as 25%, not {size!r}")
    if match[2]:
        return max(rig.least_slots, rig.slots * int(match[1]) // 100)
    if int(size) < rig.least_slots:
        raise StrataError(f"--cache-sizes {size} is too small: this model needs at least {rig.least_slots} slots")
    return int(size)


def build_matrix(rig: Rig, cache_sizes: Sequence[str]) -> list[Variant | Skipped]:
    """A baseline comes before the variants that are compared with it."""
    peers = [each for each in rig.devices if each.platform == rig.devices[0].platform]
    sizes = {_slots(size, rig): size for size in reversed(cache_sizes)}
    caches = [Variant(f"cache-{sizes[slots]}", {"expert_cache": slots}) for slots in sorted(sizes)]
    return [
        Variant("plain", _PLAIN),
        Variant("V0", _STEPWISE),
        *_roles(rig, peers),
        *_splits(rig, peers),
        *_workers(rig, peers),
        *_unless(None if rig.slots else "needs experts", *caches),
    ]


def select(matrix: Sequence[Variant | Skipped], names: Sequence[str]) -> list[Variant | Skipped]:
    """The named variants and their baselines; with no names, all."""
    by_name, wanted = {each.name: each for each in matrix}, set(names)
    for name in names:
        match by_name.get(name):
            case Variant(baseline=baseline):
                wanted.add(baseline)
            case Skipped(reason=reason):
                raise StrataError(f"--variants: {name} {reason}")
            case None:
                raise StrataError(f"--variants: there is no {name}; the variants are {', '.join(by_name)}")
    return [each for each in matrix if each.name in wanted or not names]
