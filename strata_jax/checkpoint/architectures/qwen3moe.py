"""Qwen3-30B-A3B and Qwen3-Coder: Qwen3 with routed experts and no shared one."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, ReplyFormat, TransformersForm

ARCHITECTURE = Architecture(
    name="qwen3moe",
    layers=Layers(feed_forward="experts", qk_norm=True),
    transformers=TransformersForm(
        "qwen3_moe",
        names.NORMS | names.ATTENTION | names.EXPERTS,
        defaults={"norm_topk_prob": False, "use_sliding_window": False},
    ),
    gguf=GgufForm(renames={"ffn_norm": "post_attention_norm"}),
    reply=ReplyFormat(end_tokens=("<|im_end|>", "<|endoftext|>"), calls="json"),
)
