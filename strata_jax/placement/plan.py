"""A plan says where everything goes, and so which modules each role loads."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from pallas_kernels.expert_cache import Policy, PoolLayout
from strata_jax.checkpoint import Checkpoint
from strata_jax.model import Decoder, DraftHead, Source, StateShape
from strata_jax.model.serving import engine_decoder
from strata_jax.model.weights import raw_rows
from strata_jax.options import LoadOptions
from strata_jax.placement.devices import Capability
from strata_jax.placement.report import Use, html_table, text_table
from strata_jax.placement.roles import Arithmetic


class Location(NamedTuple):
    """Roles with one location share a process, and so their weights and workspace."""

    device: Capability
    in_worker: bool


class StagePlan(NamedTuple):
    device: Capability
    layers: range
    cache: PoolLayout | None = None  # None: its experts are all on the device
    in_worker: bool = False  # in a process of its own
    fixed_experts: int = 0  # of each layer. They never leave the cache, and so need no copy in host RAM.

    @property
    def cache_slots(self) -> int | None:
        """While decoding."""
        return self.cache.slots if self.cache else None

    @property
    def lent_bytes(self) -> int:
        return self.cache.lent_bytes if self.cache else 0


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
    expert_policy: Policy | None = None  # of the expert caches, if there are any
    embedding_on_host: bool = False
    reuse_memory: int = 0
    invariant: bool = False

    @property
    def prompts_in_windows(self) -> bool:
        """Without kernels, that is the only way to give a prompt the bits of decoding."""
        return self.invariant and self.arithmetic.implementation == "reference"

    @property
    def locations(self) -> list[Location]:
        """Of each stage, and then of the drafter if there is one."""
        drafter = [Location(self.draft_device, self.draft_in_worker)] if self.draft_device else []
        return [Location(stage.device, stage.in_worker) for stage in self.stages] + drafter

    def stages_at(self, location: Location) -> list[StagePlan]:
        return [stage for stage, own in zip(self.stages, self.locations, strict=False) if own == location]

    @property
    def ram(self) -> int:
        """A CPU device's memory is the host's too."""
        return sum(use.bytes for use in self.uses if use.place == "host" or use.place.startswith("cpu"))

    def total(self, place: str) -> int:
        return sum(use.bytes for use in self.uses if use.place == place)

    def __str__(self) -> str:
        return text_table(self.uses, dict(self.budgets))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html_table(self.uses, dict(self.budgets))


def adapts_width(options: LoadOptions, plan: Plan) -> bool:
    has_drafts = options.spec > 1 or options.suffix_draft > 0
    misses_are_dear = any(stage.cache and stage.device.platform == "gpu" for stage in plan.stages)
    return has_drafts and (misses_are_dear if options.spec_adapt is None else options.spec_adapt)


def stage_module(checkpoint: Checkpoint, plan: Plan, stage: StagePlan) -> Decoder:
    on_host = checkpoint.tensors["token_embd"] if plan.embedding_on_host else None
    source = Source(checkpoint.tensors, plan.arithmetic.implementation, plan.arithmetic.widen, host_matrix=on_host)
    held = plan.ngram_table in ("device", "host")
    table = raw_rows(checkpoint.tensors["per_layer_token_embd"], plan.ngram_table == "host") if held else None
    return engine_decoder(
        checkpoint, source, stage.layers, lambda: stage.device.device, cached=stage.cache is not None, table=table
    )


_SKETCHES: weakref.WeakKeyDictionary[Checkpoint, dict[Any, Decoder]] = weakref.WeakKeyDictionary()


def stage_sketch(checkpoint: Checkpoint, plan: Plan, stage: StagePlan) -> Decoder:
    """`stage_module`, only to be looked at. Building one is slow, and many plans that are tried share it."""
    key = (
        plan.arithmetic,
        plan.embedding_on_host,
        plan.ngram_table,
        stage.device.name,
        stage.layers,
        stage.cache is None,
    )
    known = _SKETCHES.setdefault(checkpoint, {})
    if key not in known:
        known[key] = stage_module(checkpoint, plan, stage)
    return known[key]


def draft_module(checkpoint: Checkpoint, plan: Plan) -> DraftHead:
    assert checkpoint.draft is not None and plan.draft_arithmetic is not None
    shares_embedding = plan.embedding_on_host and plan.locations[-1] == plan.locations[0]
    on_host = checkpoint.tensors["token_embd"] if shares_embedding else None
    arithmetic = plan.draft_arithmetic
    source = Source(checkpoint.draft.tensors, arithmetic.implementation, arithmetic.widen, host_matrix=on_host)
    return DraftHead(checkpoint.config, checkpoint.draft, source, plan.joint_norm)
