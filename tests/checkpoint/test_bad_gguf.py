"""Each fault gets one StrataError that names its cause."""

import struct
import tracemalloc

import numpy as np
import pytest

from strata_jax.checkpoint import describe, format_description, open_checkpoint
from strata_jax.errors import StrataError
from strata_jax.runners.synth_gguf import generate
from tests.checkpoint.files import PRESETS, Q2_0, SMALL, load_gguf, save_gguf


def refused(path, match):
    with pytest.raises(StrataError, match=match) as caught:
        open_checkpoint(path)
    assert path.name in str(caught.value)
    assert "\n" not in str(caught.value)


def patched(source, target, after, skip, layout, value):
    """A copy with `value` written `skip` bytes behind the first occurrence of `after`."""
    data = bytearray(source.read_bytes())
    struct.pack_into(layout, data, data.index(after) + len(after) + skip, value)
    target.write_bytes(data)
    return target


@pytest.mark.parametrize("data", [b"", b"GG", b"<!DOCTYPE html>", b"version https://git-lfs"])
def test_not_a_gguf(tmp_path, data):
    (tmp_path / "m.gguf").write_bytes(data)
    refused(tmp_path / "m.gguf", "not a GGUF")


@pytest.mark.parametrize("keep", [4, 20, 100, 3000, 12_000, 500_000, -1])
def test_cut_off(tmp_path, small, keep):
    (tmp_path / "m.gguf").write_bytes(small().read_bytes()[:keep])
    refused(tmp_path / "m.gguf", "cut off")


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "match"),
    [
        (b"GGUF", 0, "<I", 1, "version 1"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 1 << 60, "absurd count of 1152921504606846976 tensors"),
        (b"GGUF", 12, "<Q", 1 << 33, "absurd count .* metadata keys"),
        (b"GGUF", 20, "<Q", 1 << 40, "absurd count .* bytes in a string"),
        (b"ggml.tokens", 8, "<Q", 1 << 31, "absurd count .*tokenizer.ggml.tokens"),
        (b"ggml.token_type", 8, "<Q", 1 << 30, "absurd count .*token_type"),
        (b"general.name", 0, "<I", 77, "general.name.* value type 77"),
        (b"block_count", 4, "<I", 1 << 31, "block_count is 2147483648"),
        (b"rope.dimension_count", 4, "<I", 1 << 31, "dimension_count is 2147483648"),
        (b"head_count", 4, "<I", 0, "head_count is 0"),
        (b"token_embd.weight", 0, "<I", 9, "9 axes in tensor token_embd"),
        (b"token_embd.weight", 12, "<Q", 1 << 62, "absurd count .* tensor token_embd"),
        (b"token_embd.weight", 12, "<Q", 319, "token_embd.* takes 81664 bytes, but the offsets give it 81920"),
        (b"token_embd.weight", 20, "<I", 142, "token_embd.* type 142"),
        (b"token_embd.weight", 20, "<I", 15, r"token_embd.* type 15 \(Q8_K\)"),
        (b"token_embd.weight", 20, "<I", 12, "token_embd.* do not fit Q4_K"),
        (b"output.weight", 24, "<Q", 81920 - 32, "token_embd.* offsets give it 81888"),
    ],
)
def test_a_damaged_header_is_refused_without_allocating(tmp_path, small, after, skip, layout, value, match):
    path = patched(small(), tmp_path / "m.gguf", after, skip, layout, value)
    tracemalloc.start()
    try:
        refused(path, match)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("last", [False, True])
def test_the_other_q2_0_layout_is_refused_by_tensor_name(tmp_path, small, last):
    metadata, arrays = load_gguf(small())
    name = "blk.0.ffn_down_exps.weight"
    other = {name: (np.zeros((4, 64, 34), np.uint8), arrays.pop(name).shape, Q2_0)}  # 128 weights in 34 bytes
    refused(save_gguf(tmp_path / "m.gguf", metadata, arrays | other if last else other | arrays), "blk.0.ffn_down_exps")


@pytest.mark.parametrize(
    ("keys", "arrays", "match"),
    [
        ({"general.architecture": "gemma3"}, {}, "unknown architecture 'gemma3'.*qwen4exp"),
        ({"qwen4exp.ssm.state_size": None}, {}, "qwen4exp.ssm.state_size is missing"),
        ({"qwen4exp.embedding_length": "wide"}, {}, "embedding_length is 'wide'"),
        ({"qwen4exp.rope.scaling.type": "longrope"}, {}, "longrope.* not supported"),
        ({"qwen4exp.attention.sliding_window": 128}, {}, "sliding_window.* not supported"),
        ({"qwen4exp.ple.layers": [1, 2]}, {}, "ple.layers.* not supported"),
        ({"qwen4exp.expert_used_count": 5}, {}, "more experts than there are"),
        ({"qwen4exp.ple.head_offsets": [0, 1]}, {}, "one entry per head"),
        ({"tokenizer.ggml.eos_token_id": 320}, {}, "eos_token_id is 320"),
        ({"qwen4exp.attention.head_count_kv": [0, 0, 2, 4]}, {}, "head_count_kv gives the layers the sizes"),
        ({"qwen4exp.embedding_length_out": 32}, {}, "embedding_length_out = 32 is not supported"),
        ({"general.type": "mmproj"}, {}, "not a language model.*mmproj"),
        ({}, {"blk.3.attn_k.scale": np.ones(2)}, "blk.3.attn_k.scale has shape"),
        ({}, {"blk.3.attn_k.scale": np.array([np.nan])}, "blk.3.attn_k.scale .* not numbers"),
        ({}, {"blk.3.attn_qkv.weight": np.zeros((384, 64))}, "blk.3.attn_q is stored twice"),
        ({}, {"blk.2.ssm_out.weight": None}, "blk.2.ssm_out is missing"),
        ({}, {"token_embd.weight": None}, "token_embd is missing"),
        ({}, {"blk.3.attn_k.weight": np.zeros((32, 64))}, r"blk.3.attn_k has shape \[32, 64\].*\[64, 64\]"),
        ({}, {"per_layer_token_embd.weight": np.zeros((99, 4))}, "per_layer_token_embd has shape"),
        ({}, {"blk.3.attn_q.bias": np.zeros(256)}, "blk.3.attn_q.bias is not supported"),
        ({}, {"blk.4.nextn.enorm.weight": None}, "draft head is incomplete.*nextn.enorm is missing"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, small, keys, arrays, match):
    edited = (old | new for old, new in zip(load_gguf(small()), (keys, arrays), strict=True))
    refused(save_gguf(tmp_path / "m.gguf", *({k: v for k, v in d.items() if v is not None} for d in edited)), match)


def test_shard_faults(tmp_path):
    first = generate("tiny-qwen4exp", tmp_path / "m.gguf", f32=True, shards=3, overrides=SMALL)
    second, third = (tmp_path / f"m-0000{i}-of-00003.gguf" for i in (2, 3))
    second.write_bytes(second.read_bytes()[:-4096])
    refused(first, f"shard {second.name}: .*cut off")
    second.write_bytes(third.read_bytes())
    refused(first, f"{second.name} does not say that it is shard 2")
    second.unlink()
    refused(third, f"shard {second.name} is missing")
    refused(first.rename(tmp_path / "renamed.gguf"), "one of 3 shards")


def test_a_draft_head_is_not_a_model(small):
    refused(small(mtp="only"), "pass it with --mtp")


@pytest.mark.parametrize("preset", PRESETS)
def test_fuzzed_headers_open_or_raise_strata_error(tmp_path, small, preset):
    data, rng, path = small(preset).read_bytes(), np.random.default_rng(0), tmp_path / "m.gguf"
    settings, table, end = (
        data.index(b"ggml.tokens") + 40,
        data.index(b"ggml.bos_token_id"),
        data.rindex(b"nextn.") + 64,
    )
    edges = [0, 1, 2, 3, 8, 9, 255, 4096, (1 << 22) - 1, (1 << 31) - 1, (1 << 32) - 1, 1 << 63, (1 << 64) - 1]
    path.write_bytes(data)
    outcomes = {"opened": 0, "refused": 0}
    with path.open("r+b", buffering=0) as file:
        for _ in range(300):
            header = bytearray(data[: end + 8])
            for _ in range(rng.integers(1, 3)):
                at = rng.integers(*[(0, settings), (0, settings), (table, end), (0, end)][rng.integers(4)])
                edge = edges[rng.integers(len(edges))].to_bytes(8, "little")
                change = [rng.bytes(1), edge[:1], edge[:4], edge][rng.integers(4)]
                header[at : at + len(change)] = change
            file.seek(0)
            file.write(header)
            try:
                format_description(describe(open_checkpoint(path)))
                outcomes["opened"] += 1
            except StrataError:
                outcomes["refused"] += 1
    assert outcomes["opened"] > 0
    assert outcomes["refused"] > 150
