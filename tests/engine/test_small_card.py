"""A device that is short of memory: slots by size, and slots lent to prompts."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.runtime import roles
from strata_jax.runtime.resources import Resources
from tests.engine.small_card import (
    COMMON,
    EXPERT_BYTES,
    EXPERTS,
    LAYERS,
    REPLY,
    converse,
    directory_stays_in_place,
    limit,
    model,
    plan_of,
    pool_of,
    wanted,
)
from tests.engine.support import PROMPT, load, runner_of

__all__ = ["limit", "model", "wanted"]


def test_slots_give_way_without_moving_the_directory(model, limit):
    with directory_stays_in_place(), load(model, **COMMON, vram_limit=limit, spec_adapt=True) as engine:
        assert not engine.plan.reads_experts_from_disk
        engine.generate(PROMPT, **REPLY)


@pytest.mark.slow
def test_prompts_borrow_slots_and_leave_nothing_in_their_memory(model, limit, wanted, monkeypatch):
    sizes, before_loan, strays = {"prompt": set(), "window": set()}, set(), []

    def addresses():
        on_one_device = (each for each in jax.live_arrays() if len(each.devices()) == 1)  # other tests leave the rest
        return {each.unsafe_buffer_pointer(): each.nbytes for each in on_one_device}

    def prefill(stage, state, x, taps, *, real=roles.Stage.prefill, **options):
        sizes["prompt"].add(sum(part.nbytes for part in state.pool.value.memory.parts))
        return real(stage, state, x, taps, **options)

    def keep_arrays(resources, pool, count, real=Resources.keep_arrays):
        parts = pool.value.memory.parts
        if count > len(parts) and before_loan:
            own = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(runner_of(engine).memory.state)}
            strays.append([size for address, size in addresses().items() if address not in before_loan | own])
        real(resources, pool, count)
        if count < len(parts):
            assert parts[-1].is_deleted()
            before_loan.clear()
            before_loan.update(addresses())
        else:
            sizes["window"].add(sum(part.nbytes for part in pool.value.memory.parts))

    monkeypatch.setattr(roles.Stage, "prefill", prefill)
    monkeypatch.setattr(Resources, "keep_arrays", keep_arrays)
    with load(model, **COMMON, vram_limit=limit, spec_adapt=True) as engine:
        assert converse(engine) == wanted
        layout = engine.plan.pools[0].layout
    assert engine.plan.embedding_on_host
    assert [4 * size.words for size in layout.sizes] == [EXPERT_BYTES["Q4_0"], EXPERT_BYTES["Q8_0"]]
    assert all(size.lent for size in layout.sizes) and layout.slots < (LAYERS + 1) * EXPERTS
    assert sizes == {"prompt": {layout.nbytes - layout.lent_bytes()}, "window": {layout.nbytes}}
    assert len(strays) > 3 and not any(strays)


@pytest.mark.slow
def test_without_room_to_take_them_back_decoding_goes_on_and_says_so(model, limit, wanted, caplog):
    exhausted = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
    with load(model, **COMMON, vram_limit=limit) as engine:
        with mock.patch("strata_jax.runtime.resources.pool_array", side_effect=exhausted):
            assert converse(engine) == wanted
        assert len(pool_of(engine).memory.parts) == 1
    assert caplog.text.count("no room to take back") == 1


@dataclasses.dataclass(frozen=True)
class Faulty:
    fault: str

    def start(self, layers, experts):
        return jnp.zeros((layers, experts), jnp.float32)

    def observe(self, history, used):
        return used if self.fault == "history" else history + (np.asarray(used) if self.fault == "numpy" else used)

    def priority(self, history):
        return history[0] if self.fault == "shape" else history


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Faulty("history"), r"starts with a history of float32\[6, 32\], but observes bool\[6, 32\]"),
        (Faulty("shape"), r"priority of shape \[6, 32\], not float32\[32\]"),
        (Faulty("numpy"), "Faulty must be hashable and run under jax.jit"),
        (Faulty(["a list"]), "Faulty must be hashable"),
        (Faulty, "an object with start, observe and priority"),
        ("mru", "one of auto, ema, lfru, lru"),
    ],
)
def test_a_bad_policy_is_refused_before_loading(model, policy, message):
    with pytest.raises(StrataError, match=message):
        plan_of(model, expert_policy=policy)
