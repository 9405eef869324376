"""A plan says where everything goes, and so which modules each role loads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pallas_kernels.attention import PAGE
from pallas_kernels.expert_cache import Policy, PoolLayout
from pallas_kernels.expert_cache.layout import ROW_BYTES
from pallas_kernels.rows import TILE
from strata_jax.checkpoint import Checkpoint, ModelConfig, Tensor
from strata_jax.model import Decoder, DraftHead, Source, StateShape
from strata_jax.model.serving import engine_decoder
from strata_jax.model.weights import raw_rows
from strata_jax.options import LoadOptions
from strata_jax.placement.arithmetic import Arithmetic
from strata_jax.placement.devices import Capability
from strata_jax.placement.report import Use, format_size, html_table, text_table

_SMALLEST_BUCKET = 32
_SMALLEST_PICTURE_BUCKET = 64


def picture_bucket(tokens: int) -> int:
    """What a picture is padded to. Its bits depend on that, so no option has a say."""
    return max(_SMALLEST_PICTURE_BUCKET, 1 << (tokens - 1).bit_length())


class Place(NamedTuple):
    """A device, and the process that drives it. The roles of one place share its weights and its pool."""

    device: Capability
    in_worker: bool


class StagePlan(NamedTuple):
    device: Capability
    layers: range
    in_worker: bool = False  # in a process of its own

    @property
    def place(self) -> Place:
        return Place(self.device, self.in_worker)


class PoolPlan(NamedTuple):
    place: Place
    cached: bool = False  # whether its experts lie in host RAM and pass through slots; otherwise they are resident
    layout: PoolLayout = PoolLayout()
    lent_above: tuple[int, ...] = ()  # for each array after the first: the most rows of a chunk that leaves it there
    arena: PoolLayout | None = None  # in host RAM, if that cannot hold all its experts. The rest are on disk.

    @property
    def page_bytes(self) -> int:
        return ROW_BYTES * self.layout.page_rows

    @property
    def shares_slots(self) -> bool:
        """Whether pages can take the place of experts."""
        return len(self.layout.page_starts) > self.layout.own_pages

    def arrays_beside(self, rows: int) -> int:
        """How many of its arrays stay while a chunk of so many rows is read. Decoding counts as 0 rows."""
        return 1 + sum(rows <= most for most in self.lent_above)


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
    invariant: bool
    picture_tokens: int = 0  # the most of one picture; 0 without an encoder
    pools: tuple[PoolPlan, ...] = ()  # one for each place
    budgets: tuple[tuple[str, int], ...] = ()
    draft_in_worker: bool = False
    expert_policy: Policy | None = None  # of the expert caches, if there are any
    embedding_on_host: bool = False
    reuse_memory: int = 0
    expert_folder: Path | None = None  # of their prepared copy, if a pool has an arena
    notes: tuple[str, ...] = ()  # for the start-up report
    # `account` gives the rest.
    uses: tuple[Use, ...] = ()
    expert_slots: int = 0  # with no context in use, over all devices, resident experts included
    experts_on_disk: int = 0  # that neither the devices nor RAM then hold
    snapshot_bytes: int = 0  # of one batch slot's recurrent state

    @property
    def prompts_in_windows(self) -> bool:
        """With the plain references, that is the only way to give a prompt the bits of decoding."""
        return self.invariant and not self.arithmetic.has_exact_chunks

    def bucket(self, count: int) -> int:
        """The rows that `count` tokens of a prompt are padded to: the chunk size, or a quarter of it, and so on."""
        rows = TILE if self.prompts_in_windows else self.chunk
        while rows % (4 * TILE) == 0 and rows // 4 >= max(count, _SMALLEST_BUCKET):
            rows //= 4
        return rows

    @property
    def buckets(self) -> list[int]:
        """The largest first."""
        listed = [self.bucket(min(self.chunk, self.max_context))]
        while (smaller := self.bucket(listed[-1] // 4)) < listed[-1]:
            listed.append(smaller)
        return listed

    @property
    def sees(self) -> bool:
        return self.picture_tokens > 0

    @property
    def picture_buckets(self) -> list[int]:
        return sorted({picture_bucket(1 + each) for each in range(0, self.picture_tokens, _SMALLEST_PICTURE_BUCKET)})

    def rows_for_picture(self, tokens: int) -> int:
        """A picture is encoded in the workspace of a chunk of so many rows."""
        return min(self.bucket(picture_bucket(tokens)), self.buckets[0])

    @property
    def places(self) -> list[Place]:
        """Of each stage, and then of the drafter if there is one."""
        drafter = [Place(self.draft_device, self.draft_in_worker)] if self.draft_device else []
        return [stage.place for stage in self.stages] + drafter

    def pool_at(self, place: Place) -> PoolPlan:
        return next(pool for pool in self.pools if pool.place == place)

    @property
    def has_expert_cache(self) -> bool:
        return any(pool.cached for pool in self.pools)

    @property
    def reads_experts_from_disk(self) -> bool:
        return any(pool.arena for pool in self.pools)

    @property
    def cache_layers(self) -> int:
        """That an expert cache's directory and policy have: the model's, and the drafter's if it is cached."""
        return self.stages[-1].layers.stop + (self.draft_device is not None and self.pool_at(self.places[-1]).cached)

    @property
    def context_pages(self) -> int:
        return self.shape.capacity // PAGE

    @property
    def frames(self) -> int:
        """How many pages the devices can hold. A page has a share on each."""
        counts = [len(pool.layout.page_starts) for pool in self.pools if pool.page_bytes]
        return min(counts, default=self.shape.slots * self.context_pages)

    @property
    def idle_frames(self) -> int:
        """That idle conversations may keep: a quarter of any pool in which they take experts' slots."""
        shared = [pool for pool in self.pools if pool.shares_slots]
        quarters = [max(pool.layout.own_pages, math.floor(pool.layout.nbytes / 4 / pool.page_bytes)) for pool in shared]
        return min([self.frames, *quarters])

    @property
    def ram(self) -> int:
        """A CPU device's memory is the host's too."""
        return sum(use.bytes for use in self.uses if use.place == "host" or use.place.startswith("cpu"))

    @property
    def pinned(self) -> int:
        """The RAM that devices read in place."""
        in_ram = (use for use in self.uses if use.place == "host")
        return sum(use.bytes for use in in_ram if use.role not in ("runtime", "encoder"))

    def total(self, place: str) -> int:
        return sum(use.bytes for use in self.uses if use.place == place)

    @property
    def choices(self) -> str:
        """What `auto` or a flag has chosen, for the start-up report."""
        reuse = f"{format_size(self.reuse_memory)} of RAM for reuse" if self.reuse else "no reuse"
        sizes = f"context: {self.max_context} tokens; batch: {self.shape.slots}; prompt chunks: {self.chunk} tokens"
        on_disk = f"{self.experts_on_disk} experts fit neither on a device nor in RAM, and are read from disk"
        return "\n".join([f"{sizes}; {reuse}", *[on_disk] * bool(self.experts_on_disk), *self.notes])

    def __str__(self) -> str:
        return text_table(self.uses, dict(self.budgets))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html_table(self.uses, dict(self.budgets))


def adapts_width(options: LoadOptions, plan: Plan) -> bool:
    has_drafts = options.spec > 1 or options.suffix_draft > 0
    misses_are_dear = any(pool.cached and pool.place.device.platform == "gpu" for pool in plan.pools)
    return has_drafts and (misses_are_dear if options.spec_adapt is None else options.spec_adapt)


def _source(tensors: Mapping[str, Tensor], arithmetic: Arithmetic, on_host: Tensor | None) -> Source:
    return Source(tensors, arithmetic.implementation, arithmetic.widen, host_matrix=on_host, for_cpu=arithmetic.for_cpu)


def stage_module(checkpoint: Checkpoint, plan: Plan, stage: StagePlan) -> Decoder:
    on_host = checkpoint.tensors["token_embd"] if plan.embedding_on_host else None
    source = _source(checkpoint.tensors, plan.arithmetic, on_host)
    held = plan.ngram_table in ("device", "host")
    table = raw_rows(checkpoint.tensors["per_layer_token_embd"], plan.ngram_table == "host") if held else None
    cached = plan.pool_at(stage.place).cached
    return engine_decoder(checkpoint, source, stage.layers, lambda: stage.device.device, cached=cached, table=table)


def draft_module(checkpoint: Checkpoint, plan: Plan) -> DraftHead:
    draft, arithmetic, cached = checkpoint.draft, plan.draft_arithmetic, plan.pool_at(plan.places[-1]).cached
    assert draft is not None and arithmetic is not None
    on_host = draft.embedding if plan.embedding_on_host and cached and draft.embedding is not draft.head else None
    source = _source(draft.tensors, arithmetic, on_host)
    return DraftHead(checkpoint.config, draft, source, plan.joint_norm, cached=cached and "ffn_gate_inp" in source)


class LandingShape(NamedTuple):
    """Of the memory in which a step's experts arrive from disk."""

    experts: int
    words: int


def landing_shape(config: ModelConfig, plan: Plan, arena: PoolLayout) -> LandingShape:
    """It holds all that one window can want of a layer."""
    assert config.moe is not None
    return LandingShape(min(config.moe.experts, plan.window_rows * config.moe.used), arena.sizes[-1].words)
