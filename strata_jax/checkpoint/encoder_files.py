"""A picture encoder from each kind of file that holds one, checked against the model that it is to serve."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.config import EncoderConfig
from strata_jax.checkpoint.contents import Checkpoint, EncoderCheckpoint, PictureTokens, StoredFolder
from strata_jax.checkpoint.encoder_layout import MERGE, PATCH, checked_encoder, encoder_tensors, sized_by
from strata_jax.checkpoint.fields import Fields, read_json
from strata_jax.checkpoint.gguf_file import GgufFile
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PICTURE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")

_PROJECTOR = "qwen3vl_merger"
_USUAL_IDS = {"vision_start_token_id": 248053, "image_token_id": 248056, "vision_end_token_id": 248054}


def encoder_from_mmproj(file: GgufFile, target: Checkpoint, source: str) -> EncoderCheckpoint:
    """From a GGUF of its own, as llama.cpp's converter writes with --mmproj."""
    if not ARCHITECTURES[target.config.architecture].layers.picture_encoder:
        raise StrataError(f"{target.config.architecture} models read only text, and take no picture encoder")
    if file.metadata.get("general.architecture") != "clip":
        found = file.metadata.get("general.architecture")
        raise StrataError(f"this is not a picture encoder: its general.architecture is {found!r:.80}, not 'clip'")
    keys = file.metadata.under("clip.")
    projector = keys.get("vision.projector_type", keys.get("projector_type"))
    if projector != _PROJECTOR:
        raise StrataError(f"it is for another family of models: its projector is {projector!r:.80}, not {_PROJECTOR!r}")
    keys.only("use_silu", False)
    return _from_gguf(file, keys.under("vision."), target, source)


def encoder_inside(file: GgufFile, target: Checkpoint, source: str) -> EncoderCheckpoint:
    """From the model's own GGUF, as Ollama's converter writes it."""
    return _from_gguf(file, file.metadata.under(f"{target.config.architecture}.vision."), target, source)


def encoder_from_folder(folder: Path, stored: Mapping[str, Tensor], target: Checkpoint) -> EncoderCheckpoint:
    assert isinstance(target.stored, StoredFolder)
    keys = target.stored.settings.child("vision_config")
    keys.only("hidden_act", "gelu_pytorch_tanh")
    keys.only("spatial_merge_size", MERGE)
    rope = keys.child("rope_parameters")
    rope.only("rope_type", "axial", "default")
    older, newer = (read_json(folder / name) for name in PROCESSOR_FILES)
    processor = Fields({**older.values, **newer.child("image_processor").values})
    processor.only("do_rescale", True)
    processor.only("do_normalize", True)
    tensors = encoder_tensors(stored)
    config = sized_by(tensors, keys.integer("num_heads", 16))
    config = dataclasses.replace(config, rope_base=rope.number("rope_theta", config.rope_base))
    return _checked(_with_pixel_scale(config, processor), tensors, target, target.name)


def mmproj_keys(config: EncoderConfig) -> dict[str, Any]:
    """What llama.cpp's converter writes, and RoPE's base."""
    vision = {
        "block_count": config.blocks,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn_width,
        "projection_dim": config.out_width,
        "attention.head_count": config.heads,
        "attention.layer_norm_epsilon": config.eps,
        "rope.freq_base": config.rope_base,
        "image_size": config.table_side * PATCH,
        "patch_size": PATCH,
        "spatial_merge_size": MERGE,
        "image_mean": list(config.pixel_mean),
        "image_std": list(config.pixel_std),
    }
    clip = {"has_vision_encoder": True, "projector_type": _PROJECTOR, "use_gelu": True}
    clip_keys = clip | {f"vision.{key}": value for key, value in vision.items()}
    general = {"general.architecture": "clip", "general.type": "mmproj"}
    return general | {f"clip.{key}": value for key, value in clip_keys.items()}


def _from_gguf(file: GgufFile, keys: Fields, target: Checkpoint, source: str) -> EncoderCheckpoint:
    keys.only("spatial_merge_size", MERGE)
    tensors = encoder_tensors(file.tensors)
    config = sized_by(tensors, keys.integer("attention.head_count"))
    config = dataclasses.replace(
        config,
        blocks=keys.integer("block_count", config.blocks, high=len(tensors)),
        eps=keys.number("attention.layer_norm_epsilon", config.eps),
        rope_base=keys.number("rope.freq_base", config.rope_base),
    )
    return _checked(_with_pixel_scale(config, keys), tensors, target, source)


def _with_pixel_scale(config: EncoderConfig, keys: Fields) -> EncoderConfig:
    mean = tuple(map(float, keys.items("image_mean", float, int, default=list(config.pixel_mean))))
    std = tuple(map(float, keys.items("image_std", float, int, default=list(config.pixel_std))))
    if len(mean) != 3 or len(std) != 3 or not all(each > 0 for each in std):
        raise StrataError(f"{keys.prefix}image_mean and image_std should each be three numbers, the latter positive")
    return dataclasses.replace(config, pixel_mean=mean, pixel_std=std)


def _checked(
    config: EncoderConfig, tensors: Mapping[str, Tensor], target: Checkpoint, source: str
) -> EncoderCheckpoint:
    if config.out_width != target.config.width:
        raise StrataError(
            f"it was made for another model: it gives rows of {config.out_width} values, "
            f"and this model takes {target.config.width}"
        )
    return EncoderCheckpoint(config, checked_encoder(tensors, config), _picture_tokens(target), source)


def _picture_tokens(target: Checkpoint) -> PictureTokens:
    if isinstance(target.stored, StoredFolder):
        settings, last = target.stored.settings, target.config.vocab - 1
        keys = Fields(_USUAL_IDS | {key: settings.get(key) for key in _USUAL_IDS if key in settings})
        return PictureTokens(*(keys.integer(key, low=0, high=last) for key in _USUAL_IDS))
    known = target.vocabulary.tokens
    if missing := [token for token in PICTURE_TOKENS if token not in known]:
        raise StrataError(f"the model's vocabulary has no {missing[0]}, so the model was not made to see")
    return PictureTokens(*map(known.index, PICTURE_TOKENS))
