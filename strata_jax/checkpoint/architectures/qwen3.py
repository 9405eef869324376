"""Qwen3's dense models: Llama's layers, with a norm on each query and key head."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, ReplyFormat, TransformersForm

ARCHITECTURE = Architecture(
    name="qwen3",
    layers=Layers(qk_norm=True),
    transformers=TransformersForm(
        "qwen3", names.NORMS | names.ATTENTION | names.DENSE, defaults={"head_dim": 128, "use_sliding_window": False}
    ),
    gguf=GgufForm(renames={"ffn_norm": "post_attention_norm"}),
    reply=ReplyFormat(end_tokens=("<|im_end|>", "<|endoftext|>"), calls="json"),
)
