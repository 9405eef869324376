"""Qwen3.8-Flash-Next: Qwen3.5's layers with hyper-connections, sparse attention and an n-gram table."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, ReplyFormat, TransformersForm

_MIXERS = names.HYPER_CONNECTIONS | names.ATTENTION | names.INDEXER | names.DELTANET

ARCHITECTURE = Architecture(
    name="qwen4exp",
    layers=Layers(
        feed_forward="experts and shared",
        qk_norm=True,
        gated_attention=True,
        delta_gate="sigmoid",
        hyper_connections=True,
        index_block=4,
        ngram_table=True,
        picture_encoder=True,
    ),
    transformers=TransformersForm(
        "qwen4_exp",
        _MIXERS | names.EXPERTS | names.SHARED_EXPERT | names.NGRAM,
        defaults={"head_dim": 256, "output_gate_type": "silu", "hc_count": 4, "hc_lowrank": 320},
        zero_centered_norms=True,
    ),
    gguf=GgufForm(),
    reply=ReplyFormat(end_tokens=("<|im_end|>", "<|endoftext|>"), calls="tags"),
)
