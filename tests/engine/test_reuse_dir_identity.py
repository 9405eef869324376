"""Which engines may use each other's conversations on disk. No model is loaded."""

import os
import shutil

import numpy as np
import pytest

from strata_jax import Engine, StrataError, load_model
from strata_jax.checkpoint.storage import listing_files
from strata_jax.conversations import identity
from strata_jax.engine import loading
from strata_jax.model import encoder
from strata_jax.options import LoadOptions
from tests.checkpoint.files import GOLDEN, SMALL
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.engine.support import HAS_GPU

MODEL, ENCODER = GOLDEN / "converted-sees-qwen35.gguf", GOLDEN / "mmproj-converted-sees-qwen35.gguf"


@pytest.fixture
def identity_of(tmp_path):
    def identity_of(model, **given):
        options = LoadOptions.of(reuse_dir=tmp_path / "kept", **{"max_context": 240, "kv": "f32"} | given)
        with listing_files() as files:
            checkpoint = loading.open_model(model, options)
        return identity.open_store(checkpoint, files, options, loading.plan_for(checkpoint, options)).identity

    return identity_of


def flip_a_bit_and_keep_the_times(path):
    before = os.stat(path)
    weights = np.memmap(path, mode="r+")
    weights[-200] ^= 1
    weights.flush()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_placement_does_not_count_and_arithmetic_does(identity_of, tiny_model):
    model = tiny_model("tiny-qwen4exp")
    first = identity_of(model)
    assert identity_of(model, max_context=4096, batch=2, prefill=64, expert_cache=64) == first
    others = [{"kv": "int8"}, {"invariant": False}, {"kernels": "interpret"}, {"mtp": "none"}]
    assert len({first, *(identity_of(model, **each) for each in others)}) == 1 + len(others)


@pytest.mark.parametrize("changed", [MODEL, ENCODER], ids=["model", "encoder"])
def test_files_count_by_their_contents(identity_of, tmp_path, changed):
    copy = shutil.copy(MODEL, tmp_path)
    shutil.copy(ENCODER, tmp_path)
    assert identity_of(copy) == identity_of(MODEL)
    flip_a_bit_and_keep_the_times(tmp_path / changed.name)
    assert identity_of(copy) != identity_of(MODEL)


def test_an_adapter_counts(identity_of):
    assert identity_of(MODEL) != identity_of(MODEL, lora=GOLDEN / "peft-sees-qwen35")


def test_it_counts_which_file_is_the_model_and_which_the_draft_head(identity_of, tiny_model):
    sizes = SMALL | {"layers": 1, "experts": 0}
    one, other = (tiny_model("tiny-qwen35", f32=True, seed=seed, **sizes) for seed in range(2))
    assert identity_of(one, mtp=other) != identity_of(other, mtp=one)


@pytest.mark.skipif(HAS_GPU, reason="a card's sums do not follow the CPU")
def test_a_cpus_instructions_count(identity_of, monkeypatch):
    here = identity_of(MODEL)
    monkeypatch.setitem(identity.__cpu_features__, "AVX512F", not identity.__cpu_features__["AVX512F"])
    assert identity_of(MODEL) != here


def test_a_files_digest_is_remembered_under_a_new_host_name(identity_of, monkeypatch):
    """A container gets one at each start."""
    first = identity_of(MODEL)
    monkeypatch.setattr("platform.node", lambda: "another")
    monkeypatch.setattr(identity, "_digest_of_contents", lambda _: pytest.fail("the digest was not remembered"))
    assert identity_of(MODEL) == first


def test_the_start_that_downloads_the_model_saves_for_later_ones(identity_of, hub):  # noqa: F811
    hub.files = {"m-Q8_0.gguf": MODEL.read_bytes(), "mmproj-F16.gguf": ENCODER.read_bytes()}
    downloading = identity_of("me/pack")
    assert hub.downloaded() == hub.files.keys()
    assert identity_of("me/pack") == downloading


def test_patched_code_is_refused(identity_of, monkeypatch):
    monkeypatch.setattr(encoder, "rms", lambda x, eps: x)
    with pytest.raises(StrataError, match="has been patched"):
        identity_of(MODEL)


def test_a_model_in_memory_is_refused(tmp_path):
    with pytest.raises(StrataError, match=r"model\.save"):
        Engine.from_model(load_model(GOLDEN / "hf-llama"), reuse_dir=tmp_path)
