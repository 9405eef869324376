"""Qwen3.5 and 3.6, dense: gated DeltaNet layers with gated attention between them."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, ReplyFormat, TransformersForm

ARCHITECTURE = Architecture(
    name="qwen35",
    layers=Layers(qk_norm=True, gated_attention=True, delta_gate="silu", picture_encoder=True),
    transformers=TransformersForm(
        "qwen3_5",
        names.NORMS | names.ATTENTION | names.DELTANET | names.DENSE,
        defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
        zero_centered_norms=True,
    ),
    gguf=GgufForm(renames={"ssm_dt": "ssm_dt.bias"}),  # Ollama's spelling
    reply=ReplyFormat(end_tokens=("<|im_end|>", "<|endoftext|>"), calls="tags"),
)
