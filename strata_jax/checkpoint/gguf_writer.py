"""A checkpoint, with some of its tensors replaced, as GGUF files in the form that llama.cpp's converter gives."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from strata_jax.checkpoint import companions, quants, views
from strata_jax.checkpoint.architectures import ARCHITECTURES, Architecture
from strata_jax.checkpoint.config import AttentionConfig, DeltaConfig, ModelConfig
from strata_jax.checkpoint.contents import Checkpoint
from strata_jax.checkpoint.encoder_files import mmproj_keys
from strata_jax.checkpoint.encoder_layout import ENCODER_PREFIXES, as_llama_cpp_stores
from strata_jax.checkpoint.gguf_file import GgufFile, Metadata
from strata_jax.checkpoint.gguf_metadata import metadata_of_folder, with_types
from strata_jax.checkpoint.gguf_tensors import layer_of, normalise
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError
from strata_jax.files import FileKind, atomic_path

SAVED_MODEL = FileKind("a model that strata-jax saved", rb"GGUF.{,200}general\.saved_by")

_WRITTEN_ANEW = ("general.architecture", "general.saved_by", "general.alignment", "split.")
_WITHOUT_SUFFIX = ("ssm_a", "ssm_dt.bias")
_BYTES_AT_ONCE = 1 << 26


def unedited_file(checkpoint: Checkpoint) -> GgufFile:
    """What the checkpoint's GGUF holds, or would hold. For a folder's, the vocabulary must be in a GGUF's fields."""
    config, stored = checkpoint.config, checkpoint.stored
    if isinstance(stored, GgufFile):
        return stored
    assert stored is not None
    if ARCHITECTURES[config.architecture].gguf is None:
        raise StrataError(f"GGUF has no form for {config.architecture} models")
    draft = {f"blk.{config.layers}.{name}": tensor for name, tensor in stored.draft.items()}
    metadata, rope_tensors = metadata_of_folder(checkpoint, stored)
    return GgufFile(metadata, rope_tensors | _as_stored({**checkpoint.tensors, **draft}, config))


def encoder_path(model: str | os.PathLike[str]) -> Path:
    return Path(model).parent / companions.encoder_name(os.fspath(model))


def saved_files(
    path: str | os.PathLike[str], unedited: GgufFile, checkpoint: Checkpoint, edited: Mapping[str, Tensor]
) -> dict[str | os.PathLike[str], GgufFile]:
    """The model, and its encoder if it has one. llama.cpp takes no encoder inside a model's file."""
    model, encoder = _with_edits(unedited, checkpoint.config, edited), checkpoint.encoder
    if encoder is None:
        return {path: model}
    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(ENCODER_PREFIXES)}
    tensors = as_llama_cpp_stores({name: edited.get(name, tensor) for name, tensor in encoder.tensors.items()})
    return {
        path: GgufFile(model.metadata, trunk),
        encoder_path(path): GgufFile(with_types(mmproj_keys(encoder.config)), tensors),
    }


def _with_edits(file: GgufFile, config: ModelConfig, edited: Mapping[str, Tensor]) -> GgufFile:
    """`edited` has the names of `Checkpoint.tensors`. A stored tensor that holds none of them stays as it is."""
    with_its_scales: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in file.tensors.items():
        stem = name.removesuffix(".weight").removesuffix(".scale").removesuffix(".input_scale")
        with_its_scales[stem][name] = tensor
    tensors: dict[str, Tensor] = {}
    for group in with_its_scales.values():
        parts = normalise(group, config)
        if parts.keys() & edited.keys():
            group = _as_stored({name: edited.get(name, part) for name, part in parts.items()}, config)
        tensors |= group
    return GgufFile(file.metadata, tensors)


def _as_stored(tensors: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """The inverse of `normalise`, except that only what llama.cpp needs fused is fused again."""
    architecture = ARCHITECTURES[config.architecture]
    assert architecture.gguf
    stored = {}
    for full_name, tensor in tensors.items():
        prefix = f"blk.{layer_of(full_name)}." if layer_of(full_name) >= 0 else ""
        name = full_name.removeprefix(prefix)
        if tensor.type == quants.SCALED_NVFP4:  # which no file can hold
            tensor = views.convert(tensor, "F32")
        if architecture.gguf.adjacent_rope_pairs and name in ("attn_q", "attn_k"):
            tensor = _join_rope_pairs(tensor, config.attention)
        both = [tensors.get(prefix + part) for part in ("ssm_beta", "ssm_alpha")]
        if architecture.layers.grouped_value_heads and name in ("ssm_beta", "ssm_alpha") and all(both):
            assert config.delta
            name, tensor = "ssm_ba", _interleaved([*filter(None, both)], config.delta)
        stored[prefix + _stored_name(name, architecture)] = tensor
    return stored


def _stored_name(name: str, architecture: Architecture) -> str:
    assert architecture.gguf
    if name in _WITHOUT_SUFFIX:
        return name
    theirs = {ours: theirs for theirs, ours in architecture.gguf.renames.items()}
    return f"{theirs.get(name, name)}.weight"


def _join_rope_pairs(tensor: Tensor, attention: AttentionConfig) -> Tensor:
    head_dim, rope_dims = attention.head_dim, attention.rope_dims
    order = np.argsort(np.r_[0:rope_dims:2, 1:rope_dims:2, rope_dims:head_dim])
    return views.pick_rows(tensor, tensor.shape[:-1], lambda rows: rows - rows % head_dim + order[rows % head_dim])


def _interleaved(parts: list[Tensor], delta: DeltaConfig) -> Tensor:
    """For each key head, its value heads' rows of each part in turn."""
    if len({part.type for part in parts}) > 1:
        parts = [views.convert(part, "F32") for part in parts]
    joined = views.join_rows("ssm_ba", parts)
    order = np.arange(joined.rows).reshape(len(parts), delta.key_heads, -1).swapaxes(0, 1).ravel()
    return views.pick_rows(joined, joined.shape[:-1], order.__getitem__)


def write_ggufs(files: Mapping[str | os.PathLike[str], GgufFile]) -> None:
    """None replaces an old file until all are written."""
    with contextlib.ExitStack() as unfinished:
        for path, file in files.items():
            _write(unfinished.enter_context(atomic_path(path, SAVED_MODEL)), file)


def _write(path: Path, file: GgufFile) -> None:
    """Tensors are read a piece at a time, so the file may be larger than RAM."""
    writer = gguf.GGUFWriter(path, file.metadata.text("general.architecture"))
    writer.add_string("general.saved_by", "strata-jax")
    _add_keys(writer, file.metadata)
    for name, tensor in file.tensors.items():
        # The package takes the shape as it is for any NumPy type but uint8, and the type's id for one it lacks.
        kind: Any = quants.TYPE_IDS[tensor.type]
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.int8), tensor.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout
        [out] = writer.fout
        writer.write_padding(out, out.tell())
        for tensor in file.tensors.values():
            step = math.ceil(_BYTES_AT_ONCE / tensor.row_bytes)
            for first in range(0, tensor.rows, step):
                out.write(np.ascontiguousarray(tensor.read_rows(first, min(first + step, tensor.rows))).data)
            writer.write_padding(out, out.tell())
    finally:
        writer.close()


def _add_keys(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.values.items():
        if not key.startswith(_WRITTEN_ANEW) and value != []:  # the package cannot write an empty list
            writer.add_key_value(key, value, *map(gguf.GGUFValueType, metadata.types[key]))
