"""The tensors and metadata of a preset's GGUF, as llama.cpp's converter names them. `synth_gguf` gives them values."""

import itertools
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from strata_jax.checkpoint.encoder_files import PICTURE_TOKENS
from strata_jax.runners.synth_presets import SPLIT_RULE, Preset

type Entry = tuple[str, tuple[int, ...], str | float]  # name, NumPy shape, type or the mean of a small F32 vector

MODEL_NAME = "random weights"
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _mixer(m: Preset, prefix: str) -> list[Entry]:
    wide = 4 * m.width
    return [
        (f"{prefix}_norm", (wide,), 1.0),
        (f"{prefix}_down", (m.rank, wide), m.hc),
        (f"{prefix}_up", (wide, m.rank), m.hc),
    ]


def model_entries(m: Preset, mtp: str) -> Iterator[Entry]:
    top: list[Entry] = [("token_embd", (m.vocab, m.width), m.embd), ("output", (m.vocab, m.width), m.out)]
    if not m.kinds.hyper_connections:
        top += [("output_norm", (m.width,), 1.0)]
    elif mtp != "only":
        top += _mixer(m, "output_hc")
        if m.has_table:
            top += [("per_layer_token_embd", (16 * (m.ple_size + 30), m.ple_row), m.table)]
    yield from ((f"{name}.weight", shape, kind) for name, shape, kind in top)
    for i in range(m.layers if mtp == "only" else 0, m.layers + (mtp != "none")):
        attends = i == m.layers or i % 4 == 3 or not m.kinds.delta_gate
        if not attends:
            yield f"blk.{i}.ssm_a", (m.v_heads,), -0.3
            yield f"blk.{i}.ssm_dt.bias", (m.v_heads,), -1.0
        yield from ((f"blk.{i}.{name}.weight", shape, kind) for name, shape, kind in _block(m.at(i), i, attends))


def _block(m: Preset, i: int, attends: bool) -> Iterator[Entry]:
    h, f, e, wide, hyper = m.width, m.ffn, m.experts, 4 * m.width, m.kinds.hyper_connections
    if hyper:
        for side in ("hc_attn", "hc_ffn"):
            yield from _mixer(m, side)
            yield f"{side}_inject", (4, wide), m.small
    else:
        yield from [("attn_norm", (h,), 1.0), (m.spelling("post_attention_norm"), (h,), 1.0)]
    if attends:
        q, kv = m.heads * m.head, m.kv_heads * m.head
        yield "attn_q", (2 * q if m.kinds.gated_attention else q, h), m.qkv
        yield from [("attn_k", (kv, h), m.qkv), ("attn_v", (kv, h), m.o)]
        yield "attn_output", (h, q), m.o
        yield from [("attn_q_norm", (m.head,), 1.0), ("attn_k_norm", (m.head,), 1.0)]
        if m.kinds.index_block:
            yield "indexer.q_proj", (m.index_head * m.index_heads, h), m.small
            yield "indexer.k_proj", (m.index_head, h), m.small
            yield from [("indexer.q_norm", (m.index_head,), 1.0), ("indexer.k_norm", (m.index_head,), 1.0)]
    else:
        values, channels = m.v_heads * m.state, (2 * m.k_heads + m.v_heads) * m.state
        yield from [("attn_qkv", (channels, h), m.qkv), ("attn_gate", (values, h), m.gate)]
        yield "ssm_out", (h, values), m.o
        if m.kinds.grouped_value_heads:
            yield "ssm_ba", (2 * m.v_heads, h), m.small
        else:
            yield from [("ssm_alpha", (m.v_heads, h), m.small), ("ssm_beta", (m.v_heads, h), m.small)]
        yield "ssm_conv1d", (channels, 4), "F32"
        yield "ssm_norm", (m.state,), 1.0
    if e:
        shared = m.kinds.feed_forward == "experts and shared"
        yield "ffn_gate_inp", (e, h), m.small
        if shared:
            yield "ffn_gate_inp_shexp", (h,), "F32"
        yield from [("ffn_gate_exps", (e, f, h), m.up), ("ffn_up_exps", (e, f, h), m.up)]
        yield "ffn_down_exps", (e, h, f), m.down
        if shared:
            yield from [("ffn_gate_shexp", (f, h), m.shared), ("ffn_up_shexp", (f, h), m.shared)]
            yield "ffn_down_shexp", (h, f), m.shared_down
    else:
        yield from [("ffn_gate", (f, h), m.up), ("ffn_up", (f, h), m.up), ("ffn_down", (h, f), m.down)]
    if m.has_table and i == 1:
        yield from [("ple_key", (wide, h), m.up), ("ple_value", (h, h), m.hc), ("ple_conv1d", (wide, 4), "F32")]
        yield from [(f"ple_norm_{part}", (wide,), 1.0) for part in ("key", "query", "conv")]
    if i == m.layers:
        yield "nextn.eh_proj", (h, 2 * h), m.o
        yield "nextn.enorm", (h,), 1.0
        yield "nextn.hnorm", (wide if hyper else h,), 1.0
        yield from _mixer(m, "nextn.hc_head") if hyper else [("nextn.shared_head_norm", (h,), 1.0)]


def model_keys(m: Preset, mtp: bool) -> dict[str, Any]:
    blocks, first_special, third = m.layers + mtp, m.vocab - len(_SPECIAL), m.rope // 6 + 1
    # fmt: off
    keys: dict[str, Any] = {
        "block_count": blocks, "context_length": 262144, "embedding_length": m.width, "full_attention_interval": 4,
        "attention.head_count": m.heads, "attention.head_count_kv": m.kv_heads, "attention.key_length": m.head,
        "attention.value_length": m.head, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e7,
        "rope.dimension_count": m.rope, "rope.dimension_sections": [third, third, m.rope // 2 - 2 * third, 0],
        "ssm.conv_kernel": 4, "ssm.state_size": m.state, "ssm.group_count": m.k_heads,
        "ssm.time_step_rank": m.v_heads, "ssm.inner_size": m.v_heads * m.state,
    }
    if not m.kinds.delta_gate:
        hybrid = ("ssm.", "full_attention_interval", "rope.dimension_sections")
        keys = {key: value for key, value in keys.items() if not key.startswith(hybrid)}
    if mtp:
        keys["nextn_predict_layers"] = 1
    if m.experts:
        keys |= {"expert_count": m.experts, "expert_used_count": m.used, "expert_feed_forward_length": m.ffn}
        if m.kinds.feed_forward == "experts and shared":
            keys["expert_shared_feed_forward_length"] = m.ffn
    else:
        keys["feed_forward_length"] = m.ffn
    if m.kinds.hyper_connections:
        keys |= {
            "hyper_connection.count": 4, "hyper_connection.low_rank": m.rank,
            "attention.indexer.head_count": m.index_heads, "attention.indexer.key_length": m.index_head,
            "attention.indexer.top_k": m.budget,
            "attention.compress_ratios": [4 * (i % 4 == 3 or i == m.layers) for i in range(blocks)],
        }
    if m.has_table and m.encoder != "none":  # llama.cpp's n-grams would take a picture for end tokens
        keys["ple.image_token_id"] = first_special - len(PICTURE_TOKENS) + PICTURE_TOKENS.index("<|image_pad|>")
    if m.has_table:
        sizes = np.uint64(m.ple_size) + 2 * np.arange(16, dtype=np.uint64)
        keys |= {
            "ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": 8, "ple.conv_kernel": 4,
            "ple.eos_token_id": first_special, "embedding_length_per_layer_input": m.ple_row,
            "ple.head_vocab_sizes": sizes, "ple.head_offsets": np.cumsum(sizes) - sizes,
            "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        }
    # fmt: on
    general = {"general.architecture": m.architecture, "general.name": MODEL_NAME}
    tokenizer = _tokenizer(first_special, [] if m.encoder == "none" else list(PICTURE_TOKENS))
    return general | {f"{m.architecture}.{key}": value for key, value in keys.items()} | tokenizer


def _tokenizer(first_special: int, for_pictures: list[str]) -> dict[str, Any]:
    """Byte-level BPE: the 256 bytes, lower-case words in order of length, any `for_pictures`, and the special ones."""
    ordinary = first_special - len(for_pictures)
    shifted = itertools.count(256)
    alphabet = [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(shifted)) for b in range(256)]
    spellings = (w for n in itertools.count(2) for w in itertools.product(string.ascii_lowercase, repeat=n))
    words = ["".join(letters) for letters in itertools.islice(spellings, ordinary - 256)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": SPLIT_RULE,
        "tokenizer.ggml.tokens": alphabet + words + for_pictures + _SPECIAL,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.token_type": [1] * ordinary + [3] * (len(for_pictures) + 3) + [4] * 4,
        "tokenizer.ggml.bos_token_id": first_special,
        "tokenizer.ggml.eos_token_id": first_special + 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _TEMPLATE,
    }
