"""The cache in host RAM below the device's, with a thread in place of the disk."""

import collections
import contextlib
import dataclasses
import threading
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.desk import ANSWERED, ASKED, DESK_SHAPE, Desk, is_of_step
from pallas_kernels.expert_cache import Arena, PoolLayout, RamLevel, SizeClass, asking, fetch, giving_way, locate, stage
from pallas_kernels.expert_cache.copies import gather_experts
from pallas_kernels.experts import apply_cached_experts, apply_experts
from pallas_kernels.routing import route
from pallas_kernels.simt import Stacked
from pallas_kernels.weights import Experts
from strata_jax.placement.expert_policies import POLICIES
from strata_jax.placement.host_memory import HostMemory, anonymous_memory
from tests.pallas_kernels.support import BOTH, KERNEL, empty_pool, normal, random_matrix, rows_of
from tests.pallas_kernels.test_expert_cache import after_window, held, words_at

EXPERTS = 8
WORDS = (96, 4128, 64)  # of each layer. The first and the last share slots.
POOL = PoolLayout((SizeClass(96, kept=4, lent=(2,), floor=2), SizeClass(4128, kept=3, lent=(1,), floor=3)), page_rows=5)
ARENA = PoolLayout((SizeClass(1024, kept=9), SizeClass(5120, kept=8)))


class Rig:
    def __init__(self, implementation, pool, arena, words, policy="lru", weights=None):
        self.implementation, self.reads, self._host = implementation, [], HostMemory()
        rng = np.random.default_rng(0)
        self.weights = weights or [rng.integers(2**32, size=(EXPERTS, each), dtype=np.uint32) for each in words]
        self.rows = anonymous_memory(arena.nbytes).view(np.uint32).reshape(-1, 32)
        self.at_desk = anonymous_memory(4 * np.prod(DESK_SHAPE)).view(np.int32).reshape(DESK_SHAPE)
        self.landing = anonymous_memory(4 * EXPERTS * arena.sizes[-1].words).view(np.uint32).reshape(EXPERTS, -1)
        self.desk = Desk(self.at_desk)
        self.memory, desk, landing = (
            self._host.mapped(each, jax.devices()[0], kernels=implementation == "cuda")
            for each in (self.rows, self.at_desk, self.landing)
        )
        self.arenas = [Arena(self.memory, desk, landing, each.shape) for each in self.weights]
        level = jax.jit(lambda: RamLevel.empty(len(words), EXPERTS, arena))()
        empty = empty_pool(pool, len(words), EXPERTS, POLICIES[policy]).with_cache(ram=level)
        self.pool = jax.device_put(empty, jax.devices()[0])  # as after a fetch, or the first would have its own program

    @contextlib.contextmanager
    def serving(self, before_a_read=lambda: None):
        def serve():
            while not self.desk.is_closed:
                if (number := self.desk.waiting) is not None:
                    before_a_read()
                    for landed, (layer, expert, row) in zip(self.landing, reads := self.desk.listed(), strict=False):
                        target = landed if is_of_step(number) else self.rows.reshape(-1)[32 * row :]
                        target[: self.weights[layer].shape[1]] = self.weights[layer][expert]
                        self.reads.append(layer * EXPERTS + expert)
                    self.desk.answer(number, len(reads))
                time.sleep(1e-3)

        threading.Thread(target=serve, daemon=True).start()
        try:
            yield self
        finally:
            self.desk.close()

    def fetch(self, layer, wanted):
        wanted, how = np.array(wanted, np.int32), self.implementation
        self.pool, rows = fetch(self.pool, self.arenas[layer], np.int32(layer), wanted, implementation=how)
        for expert, row in zip(wanted[wanted >= 0], np.asarray(rows)[wanted >= 0], strict=True):
            own = self.weights[layer][expert]
            np.testing.assert_array_equal(words_at(self.pool, row, len(own)), own)

    def window(self, layer, wanted):
        self.fetch(layer, wanted)
        self.pool = after_window(self.pool)

    def chunk(self, layer):
        everyone, how = np.ones(EXPERTS, bool), self.implementation
        self.pool, staged = stage(self.pool, self.arenas[layer], np.int32(layer), everyone, implementation=how)
        np.testing.assert_array_equal(staged, self.weights[layer])

    def write_back(self, lost):
        program = jax.jit(giving_way.write_back, static_argnames="implementation")
        level, _ = program(self.pool, self.memory, lost, implementation=self.implementation)
        self.pool = self.pool.with_cache(ram=level)

    def in_ram(self):
        """The experts there, each checked against its bytes, and none also on the device."""
        level = self.pool.cache.ram
        owners = {key: slot for slot, key in enumerate(np.asarray(level.directory.owner).tolist()) if key >= 0}
        listed = np.asarray(level.directory.slot_of).ravel()
        assert {key: listed[key] for key in np.flatnonzero(listed >= 0)} == owners
        for key, slot in owners.items():
            own = self.weights[key // EXPERTS][key % EXPERTS]
            slots = level.slots_below(self.pool.layout.slots_for(len(own)))
            np.testing.assert_array_equal(self.rows.reshape(-1)[32 * int(slots.row_of(slot)) :][: len(own)], own)
        assert not owners.keys() & held(self.pool)
        return set(owners)


@pytest.mark.parametrize("implementation", BOTH)
def test_the_two_levels_read_what_one_lru_cache_of_their_sizes_together_would(implementation):
    pool, arena = PoolLayout((SizeClass(96, kept=3),)), PoolLayout((SizeClass(1024, kept=9),))
    rng, recent, wanted_reads = np.random.default_rng(0), collections.OrderedDict(), []
    with Rig(implementation, pool, arena, (96, 96, 96)).serving() as rig:
        for key in rng.integers(3 * EXPERTS, size=60).tolist():
            rig.window(key // EXPERTS, [key % EXPERTS, -1])
            wanted_reads += [] if key in recent else [key]
            recent[key] = recent.pop(key, None)
            if len(recent) > 3 + 9:
                recent.popitem(last=False)
            assert held(rig.pool) == set(list(recent)[-3:]) and rig.in_ram() == set(list(recent)[:-3])
    assert rig.reads == wanted_reads and rig.desk.reads == len(wanted_reads) > 24


@pytest.mark.parametrize("implementation", BOTH)
def test_experts_that_give_way_to_a_loan_or_a_page_are_not_read_again(implementation):
    lend = jax.jit(giving_way.lend, static_argnames="implementation")
    with Rig(implementation, POOL, ARENA, WORDS).serving() as rig:
        windows = [(layer, [first, first + 1]) for first in (0, 2) for layer in range(3)]
        for window in windows:
            rig.window(*window)
        everyone = held(rig.pool) | rig.in_ram()
        assert len(held(rig.pool)) == 10 and len(everyone) == len(rig.reads) == 12

        rig.write_back(jax.jit(giving_way.lost_by_loan)(rig.pool))
        first, last = rig.pool.memory.parts
        rig.pool = lend(dataclasses.replace(rig.pool, memory=Stacked((first,))), last, implementation=implementation)
        assert len(held(rig.pool)) == 7 and held(rig.pool) | rig.in_ram() == everyone

        rig.pool = dataclasses.replace(rig.pool, memory=Stacked((rig.pool.paged_memory, jnp.zeros_like(last))))
        rig.write_back(under := POOL.slots_under([0]))
        rig.pool = dataclasses.replace(rig.pool, cache=jax.jit(giving_way.yield_to_pages)(rig.pool.cache, under))
        assert len(held(rig.pool)) == 5 and held(rig.pool) | rig.in_ram() == everyone

        for window in windows:
            rig.window(*window)
        assert len(rig.reads) == 12 and held(rig.pool) | rig.in_ram() == everyone


@pytest.mark.parametrize("implementation", BOTH)
def test_a_prompt_reads_each_expert_once_and_displaces_at_most_one_layers_worth(implementation):
    pool, arena = PoolLayout((SizeClass(96, kept=2),)), PoolLayout((SizeClass(1024, kept=16),))
    with Rig(implementation, pool, arena, (96,) * 6).serving() as rig:
        for layer in range(6):
            for wanted in ([0, 1], [2, -1]):
                rig.window(layer, wanted)
        decoded, on_device, rig.reads = rig.in_ram(), held(rig.pool), []
        assert len(decoded) == 16
        for layer in reversed(range(6)):
            rig.chunk(layer)
        assert len(set(rig.reads)) == len(rig.reads) and held(rig.pool) == on_device
        assert len(decoded - rig.in_ram()) <= EXPERTS


@pytest.mark.parametrize("implementation", BOTH)
def test_a_program_that_is_not_answered_closes_the_desk_and_goes_on(implementation, monkeypatch):
    monkeypatch.setattr(asking, "PATIENCE_SECONDS", 1)
    rig = Rig(implementation, POOL, ARENA, WORDS)
    moves = jnp.array([[3, 64], [5, 0], [-1, -1]], jnp.int32)
    for listed, is_closed in ((jnp.full_like(moves, -1), False), (moves, True)):
        zero = asking.ask(rig.arenas[0], jnp.int32(2), listed, implementation=implementation).reshape(1)
        if implementation != "reference":
            zero = asking.wait_after(rig.arenas[0], zero, implementation=implementation)
        assert zero == 0
        assert rig.desk.is_closed == is_closed
    assert rig.desk.listed() == [(2, 3, 64), (2, 5, 0)]


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize("last", [2**31 - 2, 2**32 - 2])
def test_requests_of_steps_and_of_prompts_are_told_apart_when_their_numbers_wrap(implementation, last):
    rig, kinds = Rig(implementation, POOL, ARENA, WORDS), []
    rig.at_desk.view(np.uint32)[0, [ASKED, ANSWERED]] = last
    with rig.serving(lambda: kinds.append(is_of_step(rig.desk.waiting))):
        rig.window(0, [1, 2])
        rig.window(0, [3, 4])
        rig.chunk(1)
        rig.chunk(2)
    assert kinds == [True, True, False, False]


def test_the_kernel_keeps_both_directories_as_the_reference_does():
    """With a policy whose priorities change in every window, and several misses at once."""
    rng, rigs = np.random.default_rng(0), [Rig(each, POOL, ARENA, WORDS, "ema") for each in BOTH]
    with rigs[0].serving(), rigs[1].serving():
        for _ in range(12):
            layer, wanted = int(rng.integers(3)), [*rng.integers(EXPERTS, size=3), -1]
            for rig in rigs:
                rig.fetch(layer, wanted)
            chex.assert_trees_all_equal(*(rig.pool.cache for rig in rigs))
            for rig in rigs:
                rig.pool = after_window(rig.pool)
    assert rigs[0].reads == rigs[1].reads and rigs[0].in_ram()


def test_experts_in_ram_are_copied_while_the_disk_reads_the_others():
    rng, used = np.random.default_rng(0), 2
    shapes = [(256, 512)] * 2 + [(512, 256)]  # work for all copying blocks, which the interpreter runs in lockstep
    made = [[random_matrix(rng, "Q8_0", *shape)[0] for shape in shapes] for _ in range(EXPERTS)]
    data = np.stack([np.concatenate([np.ravel(matrix.data) for matrix in expert]) for expert in made])
    layouts, words = tuple(matrix.layout for matrix in made[0]), data.shape[1]
    pool, arena = (PoolLayout((SizeClass(words, kept=slots),)) for slots in (2, 4))
    rig, x = Rig(KERNEL, pool, arena, (words,), weights=[data]), normal(rng, 8, 512)
    watched, has_overlapped = [], []

    def wait_for_the_swap():
        """Until an evicted expert lies whole in the watched slot."""
        for slot in watched:
            deadline = time.monotonic() + 60
            while not (is_there := (slot == data[:2]).all(1).any()) and time.monotonic() < deadline:
                time.sleep(0.01)
            has_overlapped.append(is_there)
            time.sleep(0.5)  # in which a kernel that does not wait would go on

    def apply(*picked):
        logits = np.tile(np.float32(np.isin(np.arange(EXPERTS), picked)), (8, 1))
        groups = route(logits, rows_of(8, (0, 8, 0, 0)), used, implementation=KERNEL).groups
        routed, _, rig.pool = apply_cached_experts(
            x, Experts(rig.arenas[0], layouts), groups, used, None, rig.pool, np.int32(0), implementation=KERNEL
        )
        wanted, _ = apply_experts(x, Experts(data, layouts), groups, used, implementation=KERNEL)
        np.testing.assert_array_equal(routed, wanted)

    with rig.serving(wait_for_the_swap):
        rig.window(0, [5, 6])
        rig.window(0, [0, 1])
        assert rig.in_ram() == {5, 6}
        slot = np.asarray(rig.pool.cache.ram.directory.slot_of)[0, 6]
        watched.append(rig.rows.reshape(4, -1)[slot, :words])
        apply(2, 6)  # the one on disk has the lower number
        assert rig.in_ram() == {0, 1, 5} and has_overlapped == [True]
        apply(0, 5)  # with no read, the second kernel brings the down matrices
        assert rig.in_ram() == {1, 2, 6} and has_overlapped == [True]


def test_a_prompts_other_experts_are_copied_before_the_disk_has_answered():
    pool, arena = PoolLayout((SizeClass(96, kept=2),)), PoolLayout((SizeClass(1024, kept=8),))
    rig, may_read = Rig(KERNEL, pool, arena, (96,)), threading.Event()
    with rig.serving(may_read.wait):
        may_read.set()
        rig.window(0, [5, 6])
        rig.window(0, [0, 1])
        may_read.clear()
        find = jax.jit(locate, static_argnames="implementation")
        rig.pool, located = find(rig.pool, rig.arenas[0], np.int32(0), np.ones(EXPERTS, bool), implementation=KERNEL)
        located = located._replace(host=rig.arenas[0])  # see `Mapped`: the engine locates and gathers in one program
        early = gather_experts(rig.pool.memory, rig.memory, located.sources, 96, implementation=KERNEL)
        np.testing.assert_array_equal(np.asarray(early)[[0, 1, 5, 6]], rig.weights[0][[0, 1, 5, 6]])
        assert np.flatnonzero(np.asarray(located.late_rows) >= 0).tolist() == [2, 3, 4, 7]
        assert rig.desk.waiting is not None
        gather = jax.jit(lambda located, pool: located.gather(pool, implementation=KERNEL))
        gather = gather.lower(located, rig.pool).compile()
        threading.Timer(0.5, may_read.set).start()  # a kernel that does not wait would have gone on by then
        np.testing.assert_array_equal(gather(located, rig.pool), rig.weights[0])
