"""A summary of a checkpoint's geometry, types and sizes, made without reading its weights."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from strata_jax.checkpoint.contents import Checkpoint, DraftCheckpoint, EncoderCheckpoint
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.sizes import format_size


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """Plain JSON values. Totals and parts are the trunk's; the draft head and the encoder are counted apart."""
    config, vocabulary = checkpoint.config, checkpoint.vocabulary
    parts: dict[str, list[Tensor]] = {}
    for name, tensor in checkpoint.tensors.items():
        parts.setdefault(_part(name), []).append(tensor)
    return {
        "name": checkpoint.name,
        "architecture": config.architecture,
        "layers": config.layers,
        "config": json.loads(json.dumps(dataclasses.asdict(config))),
        **_sizes(checkpoint.tensors.values()),
        "parts": {part: _sizes(tensors) for part, tensors in parts.items()},
        "end_ids": list(vocabulary.end_ids),
        "chat_template": vocabulary.chat_template is not None,
        "call_format": checkpoint.call_format,
        "sampling": dict(checkpoint.sampling),
        "draft": _draft(checkpoint.draft) if checkpoint.draft else None,
        "encoder": _encoder(checkpoint.encoder) if checkpoint.encoder else None,
    }


def format_description(description: Mapping[str, Any]) -> str:
    config, draft = description["config"], description["draft"]
    recurrent, sparse = sum(config["recurrent"]), sum(config["sparse"])
    kinds = {"DeltaNet": recurrent, "sparse attention": sparse, "attention": description["layers"] - recurrent - sparse}
    total = format_size(description["bytes"])
    rows = {
        "model": description["name"],
        "architecture": description["architecture"],
        "layers": f"{description['layers']}: " + ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count),
        "geometry": _settings(config, ("width", "ffn_width", "vocab", "context_length")),
        "attention": _settings(config["attention"], ("heads", "kv_heads", "head_dim", "rope_dims")),
        "DeltaNet": _settings(config["delta"], ("key_heads", "value_heads", "key_dim", "value_dim")),
        "experts": _settings(config["moe"], ("experts", "used", "width", "shared_width")),
        "hyper-connections": _settings(config["hyper"], ("streams", "rank")),
        "indexer": _settings(config["indexer"], ("heads", "dim", "block", "budget")),
        "n-grams": _settings(config["ngram"], ("layer", "size", "heads_per_ngram", "row_width")),
        "end tokens": ", ".join(map(str, description["end_ids"])),
        "chat template": "yes" if description["chat_template"] else "no",
        "tool calls": description["call_format"],
        "sampling": _settings(description["sampling"], description["sampling"]),
        "weights": f"{description['parameters']:,} in {description['tensors']} tensors, {total}",
        **{f"  {part}": _size_and_types(sizes) for part, sizes in description["parts"].items()},
        "draft head": draft["source"] if draft else "none",
    }
    if draft:
        rows["  layer"] = _size_and_types(draft)
        rows["  output"] = f"{draft['head_rows']} rows of {draft['head_type']}, {format_size(draft['head_bytes'])}"
    if encoder := description["encoder"]:
        rows["picture encoder"] = encoder["source"]
        rows["  geometry"] = _settings(encoder["config"], ("blocks", "width", "heads", "ffn_width"))
        rows["  weights"] = _size_and_types(encoder)
    return "\n".join(f"{label:<19}{text}" for label, text in rows.items() if text)


def _part(name: str) -> str:
    named = {"token_embd": "embedding", "output": "output head", "per_layer_token_embd": "n-gram table"}
    return named.get(name, "routed experts" if name.endswith("_exps") else "dense")


def _sizes(tensors: Iterable[Tensor]) -> dict[str, Any]:
    tensors = list(tensors)
    types: Counter[str] = Counter()
    for tensor in tensors:
        types[tensor.type] += tensor.nbytes
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return {
        "tensors": len(tensors),
        "parameters": parameters,
        "bytes": types.total(),
        "types": dict(types.most_common()),
    }


def _draft(draft: DraftCheckpoint) -> dict[str, Any]:
    head = {"head_rows": draft.head.shape[0], "head_type": draft.head.type, "head_bytes": draft.head.nbytes}
    return {"source": draft.source, "sparse": draft.sparse, **_sizes(draft.tensors.values()), **head}


def _encoder(encoder: EncoderCheckpoint) -> dict[str, Any]:
    config = json.loads(json.dumps(dataclasses.asdict(encoder.config)))
    return {"source": encoder.source, "config": config, **_sizes(encoder.tensors.values())}


def _settings(values: Mapping[str, Any] | None, keys: Iterable[str]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {values[key]}" for key in keys if values and values[key])


def _size_and_types(sizes: Mapping[str, Any]) -> str:
    return f"{format_size(sizes['bytes'])}: " + ", ".join(
        f"{type} {format_size(size)}" for type, size in sizes["types"].items()
    )
