"""On a full card, only a step's workspace is free. An array of the state that moved there would split it."""

import functools

import jax
import pytest

from strata_jax.runtime.resources import Resources
from tests.engine.support import PROMPT, load
from tests.engine.test_disk import short_of_ram
from tests.engine.test_small_card import COMMON, REPLY, limit, model

__all__ = ["limit", "model"]


def addresses(tree):
    return {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)}


@pytest.mark.parametrize("share_on_disk", [0, 0.3])
def test_slots_give_way_without_moving_the_directory(model, limit, share_on_disk, monkeypatch):
    moved = {"yield_slots": [], "keep_arrays": []}

    def watch(name):
        real = getattr(Resources, name)

        @functools.wraps(real)
        def watched(resources, pool, *arguments):
            before = addresses(pool.value.cache)
            real(resources, pool, *arguments)
            moved[name].append(len(addresses(pool.value.cache) - before))

        monkeypatch.setattr(Resources, name, watched)

    for name in moved:
        watch(name)
    options = short_of_ram(model, share_on_disk, vram_limit=limit) if share_on_disk else {"vram_limit": limit}
    with load(model, **COMMON | options) as engine:
        assert engine.plan.reads_experts_from_disk == bool(share_on_disk)
        engine.generate(PROMPT, **REPLY)
    assert {name: set(counts) for name, counts in moved.items()} == {"yield_slots": {0}, "keep_arrays": {0}}
