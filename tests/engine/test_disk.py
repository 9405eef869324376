"""Experts that neither the device nor RAM holds."""

import errno
import os
import shutil
import threading
import time

import numpy as np
import psutil
import pytest

from strata_jax import Engine, StrataError
from strata_jax.placement import expert_reader, host_memory
from strata_jax.placement.expert_profile import write_profile
from strata_jax.runners import bench_cases
from tests.engine.small_card import (
    COMMON,
    EXPERT_BYTES,
    EXPERTS,
    LAYERS,
    REPLY,
    TYPES,
    converse,
    directory_stays_in_place,
    limit,
    model,
    plan_of,
    pool_of,
    wanted,
)
from tests.engine.support import PLAIN, PROMPT, SPLIT, bits, eventually, load, random_ids
from tests.pallas_kernels.support import KERNEL

__all__ = ["limit", "model", "wanted"]


def short_of_ram(model, share, **given):
    """Options with which RAM lacks that share of the experts."""
    given |= {"reuse_memory": "16MiB"}  # or that would shrink first
    plan = plan_of(model, **given)
    return given | {"ram_limit": plan.ram - int(share * EXPERTS * sum(EXPERT_BYTES[each] for each in TYPES))}


@pytest.fixture(scope="module")
def options(model, limit):
    return short_of_ram(model, 0.3, vram_limit=limit)


def test_a_conversation_has_the_resident_bits_and_the_copy_is_made_once(
    model, options, wanted, tmp_path, caplog, monkeypatch
):
    uses = np.random.default_rng(0).permutation(LAYERS * EXPERTS).reshape(LAYERS, EXPERTS) + 1
    write_profile(tmp_path / "profile.json", uses, [])
    with load(model, **COMMON | options) as engine:
        assert engine.plan.pools[0].lent_above and engine.plan.pools[0].shares_slots
        with directory_stays_in_place():
            first = engine.generate(PROMPT, **REPLY)
        assert 0 < first.expert_disk_reads <= engine.stats().expert_disk_reads
        assert converse(engine) == wanted
        files = list(model.with_suffix(".experts").iterdir())
        assert len(files) == LAYERS + 1 and sum(each.stat().st_size for each in files) == engine.plan.total("disk")
        monkeypatch.setattr(bench_cases, "LONG", 40)
        monkeypatch.setattr(bench_cases, "TURN_LENGTHS", (20,))
        monkeypatch.setattr(bench_cases.Runner.generate, "__defaults__", (4,))
        figures = bench_cases.from_disk(bench_cases.Runner(engine, repeats=1, trace=tmp_path, short=20))
        assert all(
            figures[f"{name} at 20, temperature 1"]["median"] > 0 for name in ("prompt_disk_reads", "disk_reads")
        )
        assert figures["reads of 20"]["median"] > 0 and figures["read_mb"] * 1e6 >= EXPERT_BYTES["Q4_0"]
    eventually(lambda: all("experts" not in each.name for each in threading.enumerate()))

    assert f"being prepared in {model.with_suffix('.experts')}" in caplog.text
    caplog.clear()
    with load(model, **COMMON | options, expert_profile=tmp_path / "profile.json") as engine:
        assert (np.asarray(pool_of(engine).cache.directory.slot_of)[:LAYERS][uses > uses.max() - 8] >= 0).all()
        assert bits(engine.generate(PROMPT, **REPLY)) == wanted[0]
        eventually(lambda: engine._loop._thread is None)
        pool_of(engine).paged_memory.delete()  # as a failed program would, so both levels start again
        with pytest.raises(Exception, match="deleted"):
            engine.generate(PROMPT, **REPLY)
        assert bits(engine.generate(PROMPT, **REPLY)) == wanted[0]
    assert "being prepared" not in caplog.text


@pytest.mark.slow
def test_a_split_with_the_fewest_slots_has_them_too(model, wanted, tmp_path):
    options = short_of_ram(model, 0.45, **SPLIT, expert_cache=8)
    with load(model, **COMMON | options, expert_dir=tmp_path) as engine:
        assert engine.plan.experts_on_disk > EXPERTS
        assert bits(engine.generate(PROMPT, **REPLY)) == wanted[0]
        assert engine.stats().expert_disk_reads > len(TYPES) * EXPERTS  # so some were dropped, and read again


@pytest.mark.slow
def test_a_stage_in_a_worker_that_lends_its_slots_has_them_too(model, wanted, tmp_path):
    split = SPLIT | {"device_processes": "always"}
    resident = plan_of(model, **split)
    workspace = sum(use.bytes for use in resident.uses if use.what.startswith("workspace for chunks")) // 2
    limit = resident.total(resident.stages[1].device.name) - workspace
    options = short_of_ram(model, 0.3, **split, vram_limit=limit, expert_policy="lfru")
    with load(model, **COMMON | options, expert_dir=tmp_path) as engine:
        pool = engine.plan.pools[1]
        assert pool.place.in_worker and pool.arena and pool.lent_above and pool.shares_slots
        assert converse(engine) == wanted and engine.stats().expert_disk_reads > LAYERS * EXPERTS


def failing(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def step_readers():
    return [each for each in psutil.Process().children() if "step_readers" in " ".join(each.cmdline())]


@pytest.mark.parametrize("fault", ["error in a prompt", "stall in a prompt", "stall in a reply"])
def test_a_failed_read_ends_requests_with_the_files_name(model, options, wanted, fault, monkeypatch):
    release, real, tokens = threading.Event(), os.preadv, []
    monkeypatch.setattr(expert_reader, "STALL_SECONDS", 0.2 if fault == "stall in a prompt" else 2)
    with load(model, **COMMON | options) as engine:
        if fault == "error in a prompt":
            monkeypatch.setattr(os, "preadv", failing)
        elif fault == "stall in a prompt":
            monkeypatch.setattr(os, "preadv", lambda *given: release.wait() and real(*given))
        with pytest.raises(StrataError, match=r"moe\.experts/layer-\d.*(Input/output error|has not ended)"):
            for event in engine.stream(PROMPT, **REPLY | {"max_new_tokens": 100}):
                tokens.append(event)
                step_readers()[0].suspend()
        release.set()
        monkeypatch.undo()
        assert ".experts/layer-" in engine.stats().failure
        with pytest.raises(StrataError, match="load the model again"):
            engine.generate(PROMPT, **REPLY)
    assert bool(tokens) == (fault == "stall in a reply") and not step_readers()


def test_a_changed_pack_gets_a_new_copy(model, options, tmp_path):
    pack = shutil.copy(model, tmp_path / "m.gguf")
    names = []
    for _ in range(2):
        load(pack, **COMMON | options).close()
        names.append(set(os.listdir(tmp_path / "m.experts")))
        pack.write_bytes(pack.read_bytes())
    assert len(names[1]) == LAYERS + 1 and not names[0] & names[1]


def test_a_driver_that_pins_too_little_gets_a_smaller_arena(model, limit, monkeypatch, caplog):
    def pinning(real):
        def pin(self, values, *rest, **named):
            self.pinned = getattr(self, "pinned", 0) + values.nbytes
            if self.pinned > allowed:
                raise host_memory.PinningRefused("out of memory", allowed)
            return real(self, values, *rest, **named)

        return pin

    for name in ("expose", "mapped"):
        monkeypatch.setattr(host_memory.HostMemory, name, pinning(getattr(host_memory.HostMemory, name)))
    allowed = plan_of(model, vram_limit=limit).pinned * 3 // 4
    with load(model, **COMMON, vram_limit=limit) as engine:
        assert 0.9 * allowed < engine.plan.pinned < allowed and engine.plan.reads_experts_from_disk
    assert "so the model is loaded again within that" in caplog.text
    allowed = 1 << 20
    with pytest.raises(StrataError, match=r"pins only about 1\.00 MiB.*too little.*wslconfig"):
        load(model, **COMMON, vram_limit=limit)


@pytest.mark.slow
def test_on_kernels_windows_and_a_chunk_that_copies_ahead_wait_for_a_slow_disk(tiny_model, tmp_path, monkeypatch):
    sizes = {"layers": 3, "experts": 4, "used": 2, "vocab": 320, "width": 128, "ffn": 64, "k_heads": 1, "v_heads": 1}
    model = tiny_model("tiny-qwen35moe", mtp="none", **sizes, **dict.fromkeys(["up", "down", "out"], "Q8_0"))
    given = {"kernels": "auto" if KERNEL == "cuda" else KERNEL, "max_context": 80, "prefill": 72, "reuse": False}
    given |= PLAIN | {"expert_cache": 5}
    monkeypatch.setattr("strata_jax.placement.workspace.STEP_READERS", 0)  # or on a GPU an arena would save no RAM
    text, real = random_ids(16, vocab=300), os.preadv
    with Engine.load(model, **given) as engine:
        wanted, in_ram = engine.logits(text, window=8), engine.plan.ram
    with Engine.load(model, **given, ram_limit=in_ram - 1, expert_dir=tmp_path) as engine:
        assert engine.plan.reads_experts_from_disk
        np.testing.assert_array_equal(engine.logits(text[:8], window=8), wanted[:8])
        monkeypatch.setattr(os, "preadv", lambda *given: time.sleep(1) or real(*given))
        reads = engine.stats().expert_disk_reads
        np.testing.assert_array_equal(engine.logits(text), wanted)
        assert 0 < reads < engine.stats().expert_disk_reads
