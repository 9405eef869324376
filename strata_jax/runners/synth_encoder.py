"""The settings and tensors of a picture encoder with random weights, which `synth_gguf` writes beside a model."""

import dataclasses
from collections.abc import Iterator

from strata_jax.checkpoint import EncoderConfig, quants
from strata_jax.checkpoint.encoder_layout import COLOURS, PATCH, PATCH_EMBEDDING, encoder_shapes
from strata_jax.runners.synth_model import Entry

ENCODERS = {
    "full": EncoderConfig(blocks=27, width=1152, heads=16, ffn_width=4304, out_width=0, table_side=48),
    # Like the full one's, its feed-forward width fits no quantised type.
    "tiny": EncoderConfig(blocks=2, width=64, heads=2, ffn_width=80, out_width=0, table_side=6),
}


def encoder_config(size: str, model_width: int) -> EncoderConfig:
    return dataclasses.replace(ENCODERS[size], out_width=model_width)


def encoder_entries(config: EncoderConfig, type: str) -> Iterator[Entry]:
    """As `synth_gguf.write_gguf` takes them, with the types that llama.cpp's converter gives."""
    for name, shape in encoder_shapes(config).items():
        if name.endswith(".bias"):
            yield name, shape, 0.05
        elif len(shape) == 1:
            yield f"{name}.weight", shape, 1.0
        elif name == PATCH_EMBEDDING:
            for frame in ("weight", "weight.1"):
                yield f"{name}.{frame}", (config.width, COLOURS, PATCH, PATCH), "F16" if type == "F16" else "F32"
        elif name == "v.position_embd":
            yield f"{name}.weight", shape, "F32"
        else:
            yield f"{name}.weight", shape, type if quants.fits(shape[-1], type) else "F16"
