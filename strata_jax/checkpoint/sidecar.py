"""Draft heads in files of their own: other people's layouts, and the one that we write."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.architectures import by_gguf_name
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer
from strata_jax.checkpoint.draft import attach_draft, read_token_ids
from strata_jax.checkpoint.gguf_file import GgufFile, read_gguf
from strata_jax.checkpoint.gguf_model import draft_layer
from strata_jax.checkpoint.gguf_tensors import normalise
from strata_jax.checkpoint.hf_tensors import draft_from_hf, quantized
from strata_jax.checkpoint.keys import check_keys
from strata_jax.checkpoint.safetensors_file import read_safetensors, weight_files
from strata_jax.checkpoint.storage import LocalFolder
from strata_jax.checkpoint.strata_head import read_strata_directory
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError
from strata_jax.files import FileKind, atomic_path

FORMAT_VERSION = 1
OWN_HEAD = FileKind("a draft head that strata-jax wrote", rb"GGUF.*strata\.target_fingerprint")
PACKAGED_HEADS = Path(__file__).parent.parent / "heads"


def read_sidecar(path: Path, target: Checkpoint, type: str | None) -> DraftLayer:
    """`type` is what safetensors matrices are quantised to."""
    if (path / "dense.txt").exists():
        ids = read_token_ids(path / "draft_vocab.bin") if (path / "draft_vocab.bin").exists() else None
        return DraftLayer(read_strata_directory(path, target.config), str(path), token_ids=ids)
    if path.is_dir():
        # The MTP layer lies in a few of a model's shards, so a folder may hold only those.
        folder = LocalFolder(path)
        listed = list(filter(folder.holds, weight_files(path, folder)))
        stored = read_safetensors(folder, listed or [name for name in folder.names() if name.endswith(".safetensors")])
    elif path.suffix == ".safetensors":
        stored = read_safetensors(LocalFolder(path.parent), [path.name])
    else:
        return draft_from_gguf(read_gguf(path), target, str(path))
    if not (tensors := draft_from_hf(stored, target.config)):
        raise StrataError("there is no draft head here: neither mtp.* safetensors nor a dense.txt")
    return DraftLayer(quantized(tensors, type), str(path))


def packaged_head(target: Checkpoint) -> DraftLayer | None:
    """The head in this package that was trained for `target`, if any."""
    for path in sorted(PACKAGED_HEADS.glob("*.gguf")):
        file = read_gguf(path)
        if (
            file.metadata.get("general.architecture") == target.config.architecture
            and file.metadata.get("strata.target_fingerprint") == target.fingerprint
        ):
            return draft_from_gguf(file, target, str(path))
    return None


def write_draft_head(
    path: str | os.PathLike[str],
    checkpoint: Checkpoint,
    tensors: Mapping[str, np.ndarray],
    token_map: np.ndarray | None = None,
    description: str = "",
) -> None:
    """Save a head trained for `checkpoint`. `tensors` has the names and conventions of `DraftCheckpoint.tensors`."""
    floats = {
        name: Tensor.from_raw(quants.quantize(array, "F32"), array.shape, "F32") for name, array in tensors.items()
    }
    ids = None if token_map is None else np.asarray(token_map).tolist()
    attach_draft(checkpoint, DraftLayer(floats, str(path), token_ids=ids))  # never write what could not be read back
    with atomic_path(path, OWN_HEAD) as temporary:
        writer = gguf.GGUFWriter(temporary, checkpoint.config.architecture)
        writer.add_uint32("strata.format_version", FORMAT_VERSION)
        writer.add_string("strata.target_fingerprint", checkpoint.fingerprint)
        writer.add_string("strata.target_name", checkpoint.name)
        writer.add_string("strata.description", description)
        if ids is not None:
            writer.add_array("strata.draft_vocab", ids)
        for name, tensor in quantized(floats, "Q8_0").items():
            kind = gguf.GGMLQuantizationType[tensor.type]
            writer.add_tensor(f"blk.{checkpoint.config.layers}.{name}.weight", tensor.read(), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def draft_from_gguf(file: GgufFile, target: Checkpoint, source: str) -> DraftLayer:
    config, (metadata, stored) = target.config, file
    if "strata.format_version" in metadata:
        return _from_our_gguf(file, target, source)
    architecture = metadata.text("general.architecture")
    if architecture.removesuffix("-mtp") != config.architecture:
        raise StrataError(f"this draft head was made for another model: {architecture}, not {config.architecture}")
    if architecture.endswith("-mtp"):  # Strata's packer keeps the Hugging Face names
        return DraftLayer(draft_from_hf(stored, config), source)
    if not any(".nextn." in name for name in stored):
        raise StrataError("there is no draft head here: the file has no nextn tensors")
    check_keys(metadata, by_gguf_name(architecture).name)
    tensors = normalise(stored, config)
    layer = draft_layer(metadata, tensors, config, source)
    if layer is None or "nextn.eh_proj" not in layer.tensors:
        raise StrataError(f"this draft head was made for another model: it does not follow {config.layers} layers")
    if "token_embd" in tensors and (found := tensors["token_embd"].shape) != (config.vocab, config.width):
        raise StrataError(f"this draft head was made for another model: one whose embedding has shape {list(found)}")
    block = dict(layer.tensors)
    if config.hyper:  # some publishers keep the head's own mixer under the names of the model's
        if "nextn.shared_head_norm" in block:
            block["nextn.hc_head_norm"] = block.pop("nextn.shared_head_norm")
        for part in ("norm", "down", "up"):
            if f"output_hc_{part}" in tensors:
                block.setdefault(f"nextn.hc_head_{part}", tensors[f"output_hc_{part}"])
    elif "output_norm" in tensors:
        block.setdefault("nextn.shared_head_norm", tensors["output_norm"])
    return dataclasses.replace(layer, tensors=block)


def _from_our_gguf(file: GgufFile, target: Checkpoint, source: str) -> DraftLayer:
    keys = file.metadata.under("strata.")
    if (version := keys.integer("format_version")) > FORMAT_VERSION:
        raise StrataError(
            f"this draft head has format version {version}, newer than {FORMAT_VERSION}; upgrade strata-jax to read it"
        )
    if (fingerprint := keys.text("target_fingerprint")) != target.fingerprint:
        raise StrataError(
            f"this draft head was made for another model: {keys.text('target_name', 'one')} with fingerprint"
            f" {fingerprint}, not {target.name} with {target.fingerprint}"
        )
    prefix = f"blk.{target.config.layers}."
    tensors = {name.removeprefix(prefix).removesuffix(".weight"): tensor for name, tensor in file.tensors.items()}
    return DraftLayer(tensors, source, token_ids=keys.items("draft_vocab", int, default=[]) or None)
