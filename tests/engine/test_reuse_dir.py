"""Conversations on disk, on a real engine. tests/scheduling/test_disk.py has what can befall the folder."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from strata_jax import Engine, StrataError, load_model
from strata_jax.checkpoint.storage import listing_files
from strata_jax.conversations import identity
from strata_jax.conversations.folder import SUBFOLDER
from strata_jax.engine import loading
from strata_jax.options import LoadOptions
from tests.engine.support import GOLDEN, SAMPLED, SHAPE, assert_varied, bits, load, random_ids

TWO_PAGES = {"max_context": 500, "batch": 2}
PROMPT, QUESTION = random_ids(280), random_ids(20, seed=1)
REPLY = SAMPLED | {"max_new_tokens": 16, "logprobs": 3}


def restarted(model, folder, **options):
    return load(model, **TWO_PAGES, reuse=True, reuse_dir=folder, **options)


@pytest.fixture(scope="module")
def saved(flash, tmp_path_factory):
    """A folder with one turn in it; the next turn's prompt; and its reply when it is read cold."""
    folder = tmp_path_factory.mktemp("saved")
    with restarted(flash, folder) as engine:
        next_turn = PROMPT + engine.generate(PROMPT, **REPLY).tokens + QUESTION
    with load(flash, **TWO_PAGES) as engine:
        cold = engine.generate(next_turn, **REPLY)
    assert_varied(cold)
    return folder, next_turn, cold


@pytest.mark.parametrize(
    "placement",
    [
        {},
        pytest.param({"draft_device": 1}, marks=pytest.mark.slow),
        pytest.param({"layer_split": 2, "expert_cache": 64}, marks=pytest.mark.slow),
        pytest.param({"layer_split": 2, "device_processes": "always"}, marks=pytest.mark.slow),
    ],
    ids=["same", "drafter apart", "split", "workers"],
)
def test_a_restored_conversation_has_the_bits_of_a_cold_one(flash, saved, tmp_path, placement):
    folder, next_turn, cold = saved
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    with restarted(flash, tmp_path, **placement) as engine:
        restored, beside = engine.generate_batch([next_turn, next_turn[:-5]], **REPLY)
    assert (restored.reused_tokens, beside.reused_tokens) == (280 + 15, 280 + 15)
    assert bits(restored) == bits(cold)

    with restarted(flash, tmp_path) as engine:  # and what that placement wrote
        again = engine.generate(next_turn, **REPLY)
    assert (again.reused_tokens, bits(again)) == (len(next_turn) - 8, bits(cold))


def test_another_scope_and_a_flipped_byte_get_the_cold_reply(flash, saved, tmp_path, caplog):
    folder, next_turn, cold = saved
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (page,) = (tmp_path / SUBFOLDER).glob("*.page")
    with restarted(flash, tmp_path) as engine:
        guess = engine.submit(next_turn, scope="another", **REPLY).result
        data = bytearray(page.read_bytes())
        data[1000] ^= 1
        page.write_bytes(data)
        damaged = engine.generate(next_turn, **REPLY)
    assert [(each.reused_tokens, bits(each)) for each in (guess, damaged)] == [(0, bits(cold))] * 2
    assert f"dropped {page}" in caplog.text


@pytest.mark.slow
def test_a_process_that_exits_without_closing_has_saved_its_last_turn(flash, saved, tmp_path):
    _, next_turn, cold = saved
    script = """
import json, sys, strata_jax
model, options, prompt, reply = json.loads(sys.argv[1])
engine = strata_jax.Engine.load(model, **options)
engine.generate(prompt, **reply)
"""
    given = [str(flash), SHAPE | TWO_PAGES | {"reuse_dir": str(tmp_path)}, PROMPT, REPLY]
    subprocess.run([sys.executable, "-c", script, json.dumps(given)], check=True)
    with restarted(flash, tmp_path) as engine:
        restored = engine.generate(next_turn, **REPLY)
    assert (restored.reused_tokens, bits(restored)) == (280 + 15, bits(cold))


def identity_of(model, folder, **given):
    options = LoadOptions.of(reuse_dir=folder, **SHAPE | given)
    with listing_files() as files:
        checkpoint = loading.open_model(model, options)
    return identity.open_store(checkpoint, files, options, loading.plan_for(checkpoint, options)).identity


def test_entries_belong_to_the_weights_contents_and_the_arithmetic(flash, tmp_path, monkeypatch):
    folder, copy = tmp_path / "kept", shutil.copy(flash, tmp_path / "copy.gguf")
    first = identity_of(flash, folder)
    assert identity_of(copy, folder, max_context=4096, batch=1, prefill=64, expert_cache=64) == first

    before = os.stat(copy)
    weights = np.memmap(copy, mode="r+")
    weights[len(weights) // 2] ^= 1
    weights.flush()
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    others = [{"kv": "int8"}, {"invariant": False}, {"kernels": "interpret"}, {"mtp": "none"}]
    identities = [first, identity_of(copy, folder), *(identity_of(flash, folder, **each) for each in others)]
    folder_model = GOLDEN / "hf-qwen35"
    identities += [identity_of(folder_model, folder, **each) for each in ({}, {"lora": GOLDEN / "peft-qwen35"})]
    assert len(set(identities)) == len(identities)

    monkeypatch.setattr(identity, "_digest_of_contents", lambda _: pytest.fail("the digest was not remembered"))
    assert identity_of(flash, folder) == first


def test_a_model_in_memory_is_refused(tmp_path):
    with pytest.raises(StrataError, match=r"model\.save"):
        Engine.from_model(load_model(GOLDEN / "hf-llama"), reuse_dir=tmp_path)
