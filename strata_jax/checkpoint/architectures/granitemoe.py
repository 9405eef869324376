"""Granite 3 with experts. Its files give constant factors for the embedding, scores, residual and logits."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, TransformersForm

_EXPERTS = {
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}

ARCHITECTURE = Architecture(
    name="granitemoe",
    layers=Layers(feed_forward="experts"),
    transformers=TransformersForm(
        "granitemoe",
        names.NORMS | names.ATTENTION | _EXPERTS,
        defaults={"attention_multiplier": 1.0},
        expert_width_key="intermediate_size",
    ),
    gguf=GgufForm(
        renames={"ffn_norm": "post_attention_norm"},
        adjacent_rope_pairs=True,
        expert_width_key="feed_forward_length",
        required={"rope.scaling.finetuned": True},  # Granite's switch for RoPE itself
    ),
)
