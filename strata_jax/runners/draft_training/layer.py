"""The draft head as a differentiable function of its named tensors: `DraftHead` itself, without a cache."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.rows import Rows
from pallas_kernels.weights import Matrix
from strata_jax.checkpoint import Checkpoint, DraftCheckpoint, ModelConfig
from strata_jax.model import DraftHead, Head, LayerState, Residual, Source

type Tensors = dict[str, Any]  # float32 arrays by their GGUF names


class _Arrays(Source):
    """Hands modules arrays, which may be traced, in place of a file's tensors."""

    def vector(self, name: str) -> Any:
        return self.tensors[name]

    def matrix(self, name: Any) -> Matrix:
        return Matrix.plain(self.vector(name) if isinstance(name, str) else name)


def frozen_tensors(checkpoint: Checkpoint, vocabulary: np.ndarray) -> Tensors:
    """What training borrows from the model: its embedding, its last norm or mixer, and the head's chosen rows."""
    tensors = {name: each.values() for name, each in checkpoint.tensors.items() if name.startswith(("token", "output"))}
    return tensors | {"output": tensors.get("output", tensors["token_embd"])[vocabulary]}


def initial_tensors(config: ModelConfig, frozen: Tensors, ffn_width: int, seed: int) -> Tensors:
    """The sublayers start by adding nothing, and the last norm or mixer starts as the model's own."""
    rng, heads, width = np.random.default_rng(seed), config.attention, config.width
    queries, keys, wide = heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim, config.streams * width

    def random(rows: int, columns: int) -> np.ndarray:
        return rng.normal(0, 0.5 * columns**-0.5, (rows, columns))

    tensors: Tensors = {
        "nextn.enorm": np.ones(width),
        "nextn.hnorm": np.ones(wide),
        "nextn.eh_proj": random(width, 2 * width),
        "attn_q": random(2 * queries if heads.gated else queries, width),
        "attn_k": random(keys, width),
        "attn_v": random(keys, width),
        "attn_output": np.zeros((width, queries)),
        "ffn_gate": random(ffn_width, width),
        "ffn_up": random(ffn_width, width),
        "ffn_down": np.zeros((width, ffn_width)),
    }
    if heads.qk_norm:
        tensors |= {f"attn_{x}_norm": np.ones(heads.head_dim) for x in "qk"}
    if config.hyper:
        tensors |= {f"nextn.hc_head_{part}": frozen[f"output_hc_{part}"] for part in ("norm", "down", "up")}
        for mixer in ("hc_attn", "hc_ffn"):
            tensors[f"{mixer}_norm"] = np.ones(wide)
            tensors[f"{mixer}_down"] = random(config.hyper.rank, wide)
            tensors[f"{mixer}_up"] = random(wide, config.hyper.rank)
            tensors[f"{mixer}_inject"] = np.zeros((config.streams, wide))
    else:
        tensors |= {"attn_norm": np.ones(width), "post_attention_norm": np.ones(width)}
        tensors["nextn.shared_head_norm"] = frozen["output_norm"]
    return {name: each.astype(np.float32) for name, each in tensors.items()}


def forward(
    config: ModelConfig, tensors: Tensors, frozen: Tensors, hidden: Array, tokens: Array, position: Array
) -> tuple[Array, Array]:
    """`DraftHead`'s state and logits for one sequence: hidden[rows, streams, width], and the token after each."""
    source = _Arrays(tensors)
    head = DraftHead(config, DraftCheckpoint(tensors, False, frozen["token_embd"], frozen["output"], None, ""), source)
    size, zero = len(tokens), jnp.zeros(1, jnp.int32)
    rows = Rows(zero, zero + size, zero, zero, jnp.zeros_like(position), jnp.arange(size), position + 1, chunk=True)
    return head(hidden, tokens, LayerState(None, None), rows)[:2]


def target_logits(config: ModelConfig, frozen: Tensors, hidden: Array) -> Array:
    """The model's own logits over the draft vocabulary, from the state that it gave its draft head."""
    if not config.hyper:  # the state has been through the last norm already
        return hidden[:, 0] @ frozen["output"].T * config.logit_scale
    _, logits = Head(config, _Arrays(frozen), frozen["output"], "output_norm", "output_hc")(Residual(hidden))
    assert logits is not None
    return logits
