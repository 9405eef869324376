"""A device that is short of memory: slots by size, and slots lent to prompts."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.engine import loading
from strata_jax.options import LoadOptions
from strata_jax.runners import synth_gguf
from strata_jax.runtime import roles
from strata_jax.runtime.resources import Resources
from tests.engine.support import (
    PLAIN,
    PROMPT,
    SAMPLED,
    SHAPE,
    SPLIT,
    assert_varied,
    bits,
    caches_of,
    load,
    random_ids,
    runner_of,
)

LAYERS, EXPERTS = 6, 32
TYPES = "Q4_0 Q8_0"  # of the layers' experts, in turn
COMMON = {"batch": 2, "reuse": True, "suffix_draft": 0, "invariant": False}
REPLY = SAMPLED | {"max_new_tokens": 12}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"layers": LAYERS, "experts": EXPERTS, "used": 1, "ffn": 128, "width": 128, "out": "Q8_0"}
    sizes |= {"up": TYPES, "down": TYPES}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("strata_jax.placement.arithmetic._WIDEN_UP_TO", 0)
        yield synth_gguf.generate("tiny-qwen35moe", tmp_path_factory.mktemp("mixed") / "m.gguf", overrides=sizes)


def plan_of(model, **given):
    options = LoadOptions.of(**SHAPE | COMMON | given)
    return loading.plan_for(loading.open_model(model, options), options)


@pytest.fixture(scope="module")
def limit(model):
    """Too little for the workspace, the snapshot, the pages and a fifth of the experts."""
    resident = plan_of(model)
    sizes = {"main experts": 0.2, "main workspace for chunks of 32": 1, "main pool: 512 tokens of K/V": 1}
    sizes["main one snapshot"] = 1
    short = sum(use.bytes * sizes.get(f"{use.role} {use.what}", 0) for use in resident.uses)
    return resident.total(resident.stages[0].device.name) - int(short)


def converse(engine):
    """Two turns, and beside the second a prompt and a text to score, whose chunks come between its steps."""
    first = engine.generate(PROMPT, **REPLY)
    second = engine.submit(PROMPT + first.tokens + random_ids(20, seed=1), **REPLY | {"max_new_tokens": 60})
    next(iter(second))
    other, score = engine.generate(random_ids(100, seed=2), **REPLY), engine.score(random_ids(70, seed=3))
    assert_varied(first)
    assert second.result.reused_tokens > len(PROMPT)
    return [*map(bits, (first, second.result, other)), score.logprobs.tolist()]


@pytest.fixture(scope="module")
def wanted(model):
    with load(model, **COMMON | PLAIN) as engine:
        return converse(engine)


def pool_of(engine):
    return caches_of(engine).pools[0].value


@pytest.mark.slow
def test_prompts_borrow_slots_and_leave_nothing_in_their_memory(model, limit, wanted, monkeypatch):
    sizes, before_loan, strays = {"prompt": set(), "window": set()}, set(), []

    def addresses():
        return {each.unsafe_buffer_pointer(): each.nbytes for each in jax.live_arrays()}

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
    assert [4 * size.words for size in layout.sizes] == [3 * 128 * 128 // 32 * size for size in (18, 34)]
    assert all(size.lent for size in layout.sizes) and layout.slots < (LAYERS + 1) * EXPERTS
    assert sizes == {"prompt": {layout.nbytes - layout.lent_bytes()}, "window": {layout.nbytes}}
    assert len(strays) > 3 and not any(strays)


@pytest.mark.slow
def test_a_stage_in_a_worker_lends_its_slots_too(model, wanted):
    split = SPLIT | {"device_processes": "always"}
    resident = plan_of(model, **split)
    workspace = sum(use.bytes for use in resident.uses if use.what.startswith("workspace for chunks")) // 2
    limit = resident.total(resident.stages[1].device.name) - workspace
    with load(model, **COMMON | split, vram_limit=limit, expert_policy="lfru") as engine:
        assert engine.plan.pools[1].place.in_worker and engine.plan.pools[1].lent_above
        assert engine.plan.pools[1].shares_slots
        assert converse(engine) == wanted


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
