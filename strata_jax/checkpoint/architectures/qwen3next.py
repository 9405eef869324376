"""Qwen3-Next: Qwen3.5's layers, with DeltaNet's heads in their order of training and its projections interleaved."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, ReplyFormat, TransformersForm

_INTERLEAVED = {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}

ARCHITECTURE = Architecture(
    name="qwen3next",
    layers=Layers(
        feed_forward="experts and shared",
        qk_norm=True,
        gated_attention=True,
        delta_gate="silu",
        grouped_value_heads=True,
    ),
    transformers=TransformersForm(
        "qwen3_next",
        names.NORMS | names.ATTENTION | names.DELTANET | _INTERLEAVED | names.EXPERTS | names.SHARED_EXPERT,
        defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
        zero_centered_norms=True,
    ),
    gguf=GgufForm(renames={"ssm_dt": "ssm_dt.bias"}),
    reply=ReplyFormat(end_tokens=("<|im_end|>", "<|endoftext|>"), calls="json"),
)
