"""Llama and its kin, such as SmolLM2."""

from strata_jax.checkpoint.architectures import names
from strata_jax.checkpoint.architectures.terms import Architecture, GgufForm, Layers, TransformersForm

ARCHITECTURE = Architecture(
    name="llama",
    layers=Layers(),
    transformers=TransformersForm("llama", names.NORMS | names.ATTENTION | names.DENSE),
    gguf=GgufForm(
        renames={"ffn_norm": "post_attention_norm"}, adjacent_rope_pairs=True, expert_width_key="feed_forward_length"
    ),
)
