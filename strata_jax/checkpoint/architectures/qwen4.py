"""Qwen4, dense: Flash-Next's layers without experts or an n-gram table, and with more and wider index heads."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, Layers, ReplyFormat, TransformersForm

_INDEXER = {"indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}

ARCHITECTURE = Architecture(
    name="qwen4",
    layers=Layers(
        qk_norm=True,
        gated_attention=True,
        delta_gate="sigmoid",
        hyper_connections=True,
        index_block=4,
        picture_encoder=True,
    ),
    transformers=TransformersForm(
        "qwen4",
        names.HYPER_CONNECTIONS | names.ATTENTION | names.INDEXER | names.DELTANET | names.DENSE,
        defaults={"head_dim": 256, "output_gate_type": "silu", "hc_count": 4, "hc_lowrank": 320, **_INDEXER},
        zero_centered_norms=True,
    ),
    gguf=None,
    reply=ReplyFormat(end_tokens=("<|im_end|>", "<|endoftext|>"), calls="tags"),
)
