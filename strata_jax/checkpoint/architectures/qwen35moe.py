"""Qwen3.5 and 3.6 with routed experts and a gated shared one, such as Qwen3.6-35B-A3B."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, ReplyFormat, TransformersForm

ARCHITECTURE = Architecture(
    name="qwen35moe",
    layers=Layers(
        feed_forward="experts and shared", qk_norm=True, gated_attention=True, delta_gate="silu", picture_encoder=True
    ),
    transformers=TransformersForm(
        "qwen3_5_moe",
        names.NORMS | names.ATTENTION | names.DELTANET | names.EXPERTS | names.SHARED_EXPERT,
        defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
        zero_centered_norms=True,
    ),
    gguf=GgufForm(renames={"ssm_dt": "ssm_dt.bias"}),  # Ollama's spelling
    reply=ReplyFormat(end_tokens=("<|im_end|>", "<|endoftext|>"), calls="tags"),
)
