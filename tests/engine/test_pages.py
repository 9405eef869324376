"""Pages on a real engine, in a pool that experts share and that cannot hold every request."""

import dataclasses

import jax
import numpy as np
import pytest

from pallas_kernels.rows import Rows
from strata_jax import Engine
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import DrafterInputs, DrafterRows, MtpProposer
from strata_jax.decoding.state import DRAFTER, Held, stage_role
from strata_jax.engine import loading
from strata_jax.options import LoadOptions
from strata_jax.runtime.programs import program
from tests.engine.shallow import SPLIT, shallow_model
from tests.engine.support import (
    HAS_GPU,
    PLAIN,
    SAMPLED,
    SECOND,
    bits,
    caches_of,
    eventually,
    random_ids,
    runner_of,
    scheduler_of,
)

FRAMES = 4
SHAPE = {"max_context": 3 * 256 - 16, "batch": 3, "kv": "int8", "suffix_draft": 0, "batch_mtp": True, "spec": 2}


@pytest.fixture(scope="module")
def model(tiny_model):
    sizes = {"experts": 32, "used": 2, "ffn": 128, "v_heads": 2, "vocab": 512, "kv_heads": 1}
    sizes["head"] = 256 if HAS_GPU else 64  # with smaller pages, a limit would skip `FRAMES`
    if not HAS_GPU:
        return shallow_model(tiny_model, **sizes)
    types = dict.fromkeys(["up", "down", "out", "embd", "qkv", "gate", "o", "shared", "shared_down"], "Q8_0")
    return tiny_model("tiny-qwen4exp", **sizes, **types)


def crowded(model, **placement):
    """With a limit that leaves room for a context of three pages, and one page more."""
    checkpoint = loading.open_model(model, LoadOptions())

    def plan(**limit):
        return loading.plan_for(checkpoint, LoadOptions.of(**SHAPE | placement | limit))

    resident = plan()
    limit = max(resident.total(name) for name, _ in resident.budgets)
    while (planned := plan(vram_limit=limit)).frames > FRAMES or not any(pool.shares_slots for pool in planned.pools):
        page_bytes = min(pool.page_bytes for pool in planned.pools if pool.page_bytes)  # a stage may have no attention
        limit -= page_bytes * max(1, planned.frames - FRAMES)
    while plan(vram_limit=limit).frames < FRAMES:  # in a split on one card, a step may skip a count
        limit += page_bytes // 8
    return Engine.load(model, **SHAPE | placement, vram_limit=limit)


@pytest.fixture(scope="module")
def mix(model):
    """Two texts of two pages, then turns and branches. Each with what it gives alone and cold.

    The first reply needs a third page after 16 tokens, so the second must wait for it to end.
    """
    made = []

    def add(beginning, new_tokens=8):
        """Returns the prompt with its reply."""
        prompt = beginning + random_ids(30, 10 + len(made), 500)
        options = SAMPLED | {"max_new_tokens": new_tokens, "seed": len(made)}
        alone = plain.generate(prompt, **options)
        made.append((prompt, options, bits(alone)))
        return prompt + alone.tokens

    with Engine.load(model, **SHAPE | PLAIN | {"reuse": False}) as plain:
        first, second = add(random_ids(330, 0, 500), 160), add(random_ids(330, 1, 500), 48)
        add(first)
        turn = add(first)
        add(second)
        add(second[:8])
        add(add(turn[:510]))
    return made


def assert_every_page_is_free_or_cached(engine):
    eventually(lambda: engine._loop._thread is None)
    scheduler = scheduler_of(engine)
    cached = {page for snapshot in scheduler.prefix_cache._snapshots for page in snapshot.pages}
    assert scheduler.pool.room == scheduler.pool.frames and {*scheduler.pool.idle, *scheduler.pool.in_ram} == cached
    assert all(use.kv_bytes == 0 for use in engine.stats().pools)


@pytest.mark.parametrize(
    "placement",
    [
        {},
        pytest.param({"draft_device": SECOND, "device_processes": "always"}, marks=pytest.mark.slow),
        pytest.param(SPLIT | {"device_processes": "always"}, marks=pytest.mark.slow),
    ],
    ids=["one place", "drafter in a worker", "stage in a worker"],
)
def test_a_mix_that_overcommits_the_pool_gives_each_request_its_own_bits(model, mix, placement, monkeypatch):
    monkeypatch.setattr("strata_jax.engine.scheduler._PAGES_AHEAD", 0)
    waited_in_ram = []

    def note(_):
        waited_in_ram.extend(page.frame is None for each in scheduler_of(engine).active for page in each.pages)

    with crowded(model, **placement) as engine:
        assert engine.plan.frames == FRAMES and any(pool.shares_slots for pool in engine.plan.pools)
        first = [engine.submit(prompt, on_event=note, **options) for prompt, options, _ in mix[:2]]
        assert [bits(each.result) for each in first] == [wanted for *_, wanted in mix[:2]]
        assert any(waited_in_ram)
        doomed = engine.submit(mix[2][0], max_new_tokens=100, on_event=lambda _: doomed.cancel(), **SAMPLED)
        later = [engine.submit(prompt, **options) for prompt, options, _ in mix[2:]]
        assert [bits(each.result) for each in later] == [wanted for *_, wanted in mix[2:]]
        assert doomed.result.finish_reason == "cancelled" and max(each.result.reused_tokens for each in later) > 512
        assert_every_page_is_free_or_cached(engine)


@pytest.mark.skipif(HAS_GPU, reason="offline_compile checks a GPU's programs")
@pytest.mark.parametrize("chunk", [False, True])
@pytest.mark.slow
def test_no_program_copies_the_pool(model, chunk):
    with crowded(model) as engine:
        deployment, caches, sampling = (
            runner_of(engine).deployment,
            caches_of(engine),
            runner_of(engine).memory.state.sequences.sampling,
        )
        layers, pool = caches[stage_role(0)]
        huge = jax.ShapeDtypeStruct((1 << 22, 32), np.uint32)
        pool, spans = pool.value.with_paged_memory(huge), [np.zeros(3, np.int32)] * 4
        decoder, rows = deployment.stages[0].target.weights, Rows.of(8, *spans, chunk=chunk)
        residual, step, *_ = jax.eval_shape(
            stage.embed,
            decoder.embedding,
            stage.Batch(np.zeros((8, 3), np.int32), rows, np.zeros((8, *runner_of(engine)._table.row_shape), np.uint8)),
        )
        lowered = [
            program(stage.layer, donate=(2, 3)).lower(decoder.layers[-1], residual, layers.value[-1], pool, step)
        ]
        drafter = deployment.drafter.target.weights, caches[DRAFTER]._replace(pool=Held(pool))
        kept = DrafterRows(residual.streams, np.zeros(8, np.int32), *spans[:3])
        if chunk:
            lowered.append(
                program(MtpProposer.draft_fill, donate=(1,), static=("chunk",)).lower(*drafter, kept, chunk=True)
            )
        else:
            for proposer in (dataclasses.replace(drafter[0], steps=3, adapts=each) for each in (False, True)):
                lowered.append(
                    program(MtpProposer.propose, donate=(1,)).lower(
                        proposer,
                        drafter[1],
                        DrafterInputs(kept, sampling.without_biases(), np.zeros((3, 2), np.float32)),
                    )
                )
        for each in lowered:
            memory = each.compile().memory_analysis()
            assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < huge.size
