"""A new `DraftHead` to train, and the way from its parameters back to a file's tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from pallas_kernels.rows import Rows
from strata_jax.checkpoint import Checkpoint, DraftCheckpoint, Tensor, views
from strata_jax.model import DraftHead, Head, LayerState, Loader, Residual, Source

type Tensors = dict[str, Any]  # float32 arrays by their GGUF names

# The embedding and the output matrix are the model's own.
TRAINED = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("embedding")), nnx.Not(nnx.PathContains("output")))


def initial_tensors(checkpoint: Checkpoint, ffn_width: int, seed: int) -> Tensors:
    """The sublayers start by adding nothing, and the last norm or mixer starts as the model's own."""
    config, rng = checkpoint.config, np.random.default_rng(seed)
    heads, width = config.attention, config.width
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
        tensors |= {
            f"nextn.hc_head_{part}": checkpoint.tensors[f"output_hc_{part}"].values() for part in ("norm", "down", "up")
        }
        for mixer in ("hc_attn", "hc_ffn"):
            tensors[f"{mixer}_norm"] = np.ones(wide)
            tensors[f"{mixer}_down"] = random(config.hyper.rank, wide)
            tensors[f"{mixer}_up"] = random(wide, config.hyper.rank)
            tensors[f"{mixer}_inject"] = np.zeros((config.streams, wide))
    else:
        tensors |= {"attn_norm": np.ones(width), "post_attention_norm": np.ones(width)}
        tensors["nextn.shared_head_norm"] = checkpoint.tensors["output_norm"].values()
    return {name: each.astype(np.float32) for name, each in tensors.items()}


def _output_rows(checkpoint: Checkpoint, vocabulary: np.ndarray) -> Tensor:
    return views.subset_rows(checkpoint.tensors.get("output", checkpoint.tensors["token_embd"]), vocabulary)


def load_model_head(checkpoint: Checkpoint, vocabulary: np.ndarray, device: Any = None) -> Head:
    """The model's own last norm and output matrix, for these tokens."""
    source = Source(checkpoint.tensors, widen=True, differentiable=True)
    head = Head(checkpoint.config, source, _output_rows(checkpoint, vocabulary), "output_norm", "output_hc")
    return Loader().load(head, device or jax.devices()[0])


def model_logits(head: Head, hidden: Array) -> Array:
    """From the state that the model gave its draft head."""
    if not head.config.hyper:  # the state has been through the last norm already
        return head.output(hidden[:, 0]) * head.config.logit_scale
    _, logits = head(Residual(hidden))
    assert logits is not None
    return logits


def load_draft_head(checkpoint: Checkpoint, tensors: Tensors, vocabulary: np.ndarray) -> tuple[DraftHead, list[str]]:
    """The module, and the name in `tensors` of each leaf of its `TRAINED` state."""
    stored = {name: Tensor.from_raw(each, each.shape, "F32") for name, each in tensors.items()}
    draft = DraftCheckpoint(
        tensors=stored,
        sparse=False,
        embedding=checkpoint.tensors["token_embd"],
        head=_output_rows(checkpoint, vocabulary),
        token_map=vocabulary,
        source="",
    )
    unloaded = DraftHead(checkpoint.config, draft, Source(stored, widen=True, differentiable=True))
    name_of = {tensor: name for name, tensor in stored.items()}
    names = [name_of[pending.tensors[0]] for pending in jax.tree.leaves(nnx.state(unloaded, TRAINED))]
    return Loader().load(unloaded, jax.devices()[0]), names


def read_sequence(head: DraftHead, hidden: Array, tokens: Array, position: Array) -> tuple[Array, Array]:
    """The head's state and logits, with a gradient. `hidden` is [rows, streams, width]; a token follows each row."""
    size, zero = len(tokens), jnp.zeros(1, jnp.int32)
    rows = Rows(
        first=zero,
        count=zero + size,
        start=zero,
        settled=zero,
        slot=jnp.zeros_like(position),
        offset=jnp.arange(size),
        length=position + 1,
        chunk=True,
    )
    state, logits, *_ = head(hidden, tokens, LayerState(None, None), rows)
    return state, logits
