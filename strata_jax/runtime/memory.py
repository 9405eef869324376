"""The owner of the one `DecodeState`: all that the devices remember. No step may run while it is changed here."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.expert_cache import Pool
from strata_jax.decoding.positions import TextPositions
from strata_jax.decoding.state import (
    DRAFTER,
    MOST_DRAFTS,
    Caches,
    DecodeState,
    DraftTokens,
    Held,
    SequenceState,
    stage_role,
)
from strata_jax.placement.plan import Plan, PoolPlan
from strata_jax.placement.workspace import PAGES_AT_ONCE
from strata_jax.runtime import state_copies
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.processes import Process
from strata_jax.runtime.resources import Resources
from strata_jax.runtime.roles import LayerRole, Sampler
from strata_jax.runtime.work import Admission, PageCopy, Saved, Start, StateLayout


class _Share(NamedTuple):
    """One place's share of the state."""

    planned: PoolPlan
    process: Process
    layers: state_copies.Layers
    pool: Held[Pool]


def is_intact(state: object) -> bool:
    """A program that fails may have consumed what was donated to it."""
    with contextlib.suppress(RuntimeError):
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
            jax.block_until_ready(state)
            return True
    return False


class Memory:
    def __init__(self, plan: Plan, deployment: Deployment) -> None:
        self._plan, self._deployment, self._transfers = plan, deployment, deployment.transfers
        self._on_device: Saved | None = None  # the newest snapshot
        self.reset()

    def reset(self) -> None:
        deployment, places = self._deployment, [pool.place for pool in self._plan.pools]
        self.give_up()  # first, so that there is room for the new
        sequences = deployment.sampler.call(Sampler.empty_state, sees=self._plan.sees)
        layers = {role: owner.call(LayerRole.empty_state) for role, owner in deployment.with_layers.items()}
        self._transfers.wait((sequences, layers))  # or they might take the room that a pool leaves for steps
        pools = [deployment.resources[place].call(Resources.empty_pool) for place in places]
        pool_of = tuple(zip(layers, map(places.index, self._plan.places), strict=True))
        self.state = DecodeState(sequences, Caches(layers, pools, pool_of))
        self._arrays = [1] * len(pools)
        self.frames_of: dict[int, list[int]] = {}  # by slot
        self._hooked_slots: set[int] = set()

    def give_up(self) -> object:
        """All that it has on the devices."""
        snapshot, self._on_device = self._on_device, None
        return self.__dict__.pop("state", None), snapshot and snapshot.arrays

    def _shares(self) -> list[_Share]:
        caches = self.state.caches
        return [
            _Share(
                planned=planned,
                process=self._deployment.resources[planned.place].process,
                layers=[caches.layers[role] for role, pool in caches.pool_of if pool == number],
                pool=caches.pools[number],
            )
            for number, planned in enumerate(self._plan.pools)
        ]

    def layout(self) -> StateLayout:
        layer_names = {stage_role(n): [f"layers.{i}" for i in each.layers] for n, each in enumerate(self._plan.stages)}
        layer_names[DRAFTER] = ["draft"]
        layout = StateLayout([], [])
        for number, share in enumerate(self._shares()):
            names = [name for role, pool in self.state.caches.pool_of if pool == number for name in layer_names[role]]
            paged, recurrent = share.process.ask(state_copies.describe, share.layers, names)
            layout.page.extend([paged] if paged else [])
            layout.recurrent.append(recurrent)
        return layout

    def is_intact(self) -> bool:
        shares_are = all(each.process.ask(is_intact, (each.layers, each.pool)) for each in self._shares())
        return shares_are and self._deployment.sampler.process.ask(is_intact, self.state.sequences)

    def is_lent_for(self, rows: int) -> bool:
        return self._arrays == [pool.arrays_beside(rows) for pool in self._plan.pools]

    def lend(self, rows: int) -> None:
        """Leave free just the workspace of a chunk of so many rows, or none. The last chunk's arrays must be gone."""
        if not self.is_lent_for(rows):
            wanted = [pool.arrays_beside(rows) for pool in self._plan.pools]
            self._transfers.wait(self.state)  # until those arrays are really free
            self._arrays = []  # unknown, if this fails
            for share, count in zip(self._shares(), wanted, strict=True):
                self._deployment.resources[share.planned.place].ask(Resources.keep_arrays, share.pool, count)
            self._arrays = wanted

    # Pages

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        """In their order. Saves go a few at a time, so that one's journey overlaps the next one's."""
        shares = [each for each in self._shares() if each.planned.page_bytes]
        for saving, run in itertools.groupby(copies, lambda copy: isinstance(copy.target, Saved)):
            for group in itertools.batched(run, PAGES_AT_ONCE if saving else 1):
                sources, targets = zip(*group, strict=True)
                if saving:
                    by_share = [each.process.ask(state_copies.save_pages, each.pool, sources) for each in shares]
                    for number, target in enumerate(targets):
                        target.arrays = [pages[number] for pages in by_share]
                    continue
                (source,), (target,) = sources, targets
                for number, share in enumerate(shares):
                    if isinstance(source, Saved):
                        share.process.ask(state_copies.write_page, share.pool, target, source.arrays[number])
                    else:
                        share.process.ask(state_copies.copy_page, share.pool, source, target)

    def yield_slots(self, frames_in_use: frozenset[int]) -> None:
        for share in self._shares():
            if share.planned.shares_slots:
                self._deployment.resources[share.planned.place].ask(Resources.yield_slots, share.pool, frames_in_use)

    def write_table(self, slot: int, frames: list[int]) -> None:
        self.frames_of[slot] = frames
        for share in self._shares():
            if share.planned.page_bytes:
                starts = np.full(self._plan.context_pages, -1, np.int32)
                starts[: len(frames)] = share.planned.layout.page_starts[frames]
                share.process.ask(state_copies.write_tables, share.layers, np.int32(slot), starts)

    # Recurrent state

    def _lend_for_snapshot(self) -> None:
        if self._plan.snapshot_bytes and self.is_lent_for(0):
            self.lend(1)

    def to_ram(self, snapshot: Saved | None) -> None:
        if snapshot and snapshot is self._on_device:
            self._on_device = None
            snapshot.arrays = self._transfers.fetch(snapshot.arrays)

    def save(self, slot: int, snapshot: Saved) -> None:
        """The newest stays on the devices, unless a pool has had to lend the room for it."""
        self.to_ram(self._on_device)  # its copy to the host has had time to finish
        self._lend_for_snapshot()
        arrays = [
            each.process.call(state_copies.read_recurrent, each.layers, np.int32(slot)) for each in self._shares()
        ]
        if self.is_lent_for(0):
            snapshot.arrays, self._on_device = arrays, snapshot
        else:
            snapshot.arrays = self._transfers.fetch(arrays)

    def admit(self, admission: Admission) -> None:
        slot, attachment = admission.slot, admission.attachment
        if slot in self._hooked_slots:  # a hook may have left NaN, and masking by a zero weight would keep it
            for share in self._shares():
                share.process.ask(state_copies.wipe, share.layers, np.int32(slot))
            self._hooked_slots.remove(slot)
        if attachment and attachment.has_functions:
            self.lend(0)  # its arrays must not lie where the expert cache will want its slots back
            attachment.enter(slot)
            if attachment.points.hooks:
                self._hooked_slots.add(slot)
        if admission.recurrent_state and self._plan.snapshot_bytes:
            self._lend_for_snapshot()
            for share, arrays in zip(self._shares(), admission.recurrent_state.arrays, strict=True):
                share.process.ask(state_copies.write_recurrent, share.layers, np.int32(slot), arrays)

    def padded(self, tokens: Sequence[int]) -> Any:
        return np.pad(np.array(tokens, np.int32), (0, self._plan.shape.capacity - len(tokens)))

    def start(self, start: Start) -> None:
        integer: Any = np.int32
        no_drafts: Any = np.zeros(MOST_DRAFTS, np.float32)
        values = SequenceState(
            tokens=self.padded(start.tokens),
            length=integer(len(start.tokens)),
            num_computed=integer(start.num_computed),
            state_position=integer(start.state_position),
            max_length=integer(start.max_length),
            drafts=DraftTokens(integer(no_drafts), no_drafts, integer(0), no_drafts),
            sampling=start.sampling,
            positions=TextPositions.after(start.pictures) if self._plan.sees else None,
        )
        sequences = self._deployment.sampler.call(Sampler.write_slot, self.state.sequences, integer(start.slot), values)
        self.state = self.state._replace(sequences=sequences)

    def expert_uses(self) -> np.ndarray:
        """int32[layers, experts]: the windows that wanted each expert. Resident experts are not counted."""
        cached = [each for each in self._shares() if each.planned.cached]
        return np.sum([each.process.ask(state_copies.expert_uses, each.pool) for each in cached], axis=0)
