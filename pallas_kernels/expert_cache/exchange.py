"""A window's look-up in both levels and its request to the disk, as one kernel. `look_up_in_both` is its reference."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.expert_cache import asking, assigning
from pallas_kernels.expert_cache.assigning import Level, Taken
from pallas_kernels.expert_cache.directory import Assignment
from pallas_kernels.expert_cache.layout import Slots
from pallas_kernels.expert_cache.ram_level import Arena, RamLevel
from pallas_kernels.expert_cache.ranking import LaterUrgency
from pallas_kernels.simt import Implementation


def _hand_over(ram: Level, layer: Array, slot: Array, on_device: Taken) -> None:
    """A missed expert leaves its `slot` in RAM to the one that it has evicted from the device."""
    directory, missed, evicted = ram.directory, on_device.missed, on_device.evicted
    simt.store(directory.slot_of, layer, simt.thread_index(), values=[jnp.int32(-1)], mask=missed)
    simt.store(directory.slot_of, 0, evicted, values=[slot], mask=missed & (evicted >= 0))
    simt.store(directory.owner, slot, values=[evicted], mask=missed)
    simt.store(ram.urgency, slot, values=[on_device.evicted_urgency], mask=missed)


def _exchange(memory: SimpleNamespace, slots: Slots, candidates: slice, below: Slots) -> None:
    request = assigning.load_request(memory)
    device_entry, ram_entry = (assigning.load_entry(level, request.layer) for level in (memory.device, memory.ram))
    wanted = assigning.is_wanted(memory, request)
    on_device = assigning.take_slots(memory, memory.device, device_entry, request, wanted, candidates)
    in_ram = assigning.take_slots(memory, memory.ram, ram_entry, request, on_device.missed, below.within(1))
    _hand_over(memory.ram, request.layer, in_ram.slot, on_device)

    pool_row, arena_row = slots.row_of(on_device.slot), below.row_of(in_ram.slot)
    ready = on_device.misses - in_ram.misses  # their copies come first, and fill the link while the host reads
    turn = jnp.where(in_ram.missed, ready + in_ram.turn, on_device.turn - in_ram.turn)
    for count, value in ((memory.ready, ready), (memory.late, in_ram.misses), (memory.has_arrived, jnp.int32(0))):
        simt.store(count, values=[value], mask=simt.thread_index() == 0)
    assigning.list_moves(memory.swaps, on_device._replace(turn=turn), arena_row, pool_row)
    assigning.list_moves(memory.reads, in_ram, simt.thread_index(), arena_row)
    assigning.list_rows(memory, request, on_device.missed, pool_row)  # its barrier also completes `reads`
    asking.post(memory.desk, request.layer, memory.reads, assigning.THREADS, of_step=True)


def exchange(
    device: Level,
    ram: RamLevel,
    arena: Arena,
    later: LaterUrgency,
    layer: Array,
    experts: Array,
    slots: Slots,
    candidates: slice,
    *,
    implementation: Implementation,
) -> tuple[Assignment, RamLevel, asking.Awaited]:
    """The assignment's `moves` are swaps with the arena, of which the last must wait for the disk."""
    done = assigning.launch(
        functools.partial(_exchange, slots=slots, candidates=candidates, below=ram.slots_below(slots)),
        "exchange_slots",
        implementation,
        layer=layer,
        experts=experts,
        later=later,
        levels={"device": device, "ram": Level(ram.directory, ram.urgency)},
        move_lists=["swaps", "reads"],
        counts=["ready", "late", "has_arrived"],
        desk=arena.desk,
    )
    hit_rows, missed_rows = done.by_kind
    assigned = Assignment(done.device.directory, done.device.urgency, hit_rows, missed_rows, done.swaps)
    ram = replace(ram, directory=done.ram.directory, urgency=done.ram.urgency)
    return assigned, ram, asking.Awaited(arena.desk, arena.landing, done.ready, done.late, done.has_arrived)
