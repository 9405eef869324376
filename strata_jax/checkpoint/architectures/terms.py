"""The terms in which an architecture is described."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Layers:
    """The kinds of sublayer. Their sizes come from a model's files."""

    feed_forward: Literal["dense", "experts", "experts and shared"] = "dense"
    qk_norm: bool = False
    gated_attention: bool = False
    delta_gate: Literal["silu", "sigmoid"] | None = None  # DeltaNet's output gate; None without DeltaNet layers
    grouped_value_heads: bool = False  # see DeltaConfig.grouped
    hyper_connections: bool = False
    index_block: int | None = None  # tokens in a block of sparse attention, unless the file says; None if dense
    ngram_table: bool = False  # whether a model may have one
    picture_encoder: bool = False  # likewise


@dataclass(frozen=True)
class GgufForm:
    """How llama.cpp's converter writes it. Tensors have our names, apart from `renames`."""

    renames: Mapping[str, str] = field(default_factory=dict)
    adjacent_rope_pairs: bool = False  # RoPE turns rows (2j, 2j + 1) of each head
    expert_width_key: str = "expert_feed_forward_length"
    required: Mapping[str, Any] = field(default_factory=dict)  # keys that are refused with any other value


@dataclass(frozen=True)
class TransformersForm:
    """How transformers saves it."""

    model_type: str
    block_names: Mapping[str, str]  # a layer's tensors: their names to ours
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' values for what config.json omits
    zero_centered_norms: bool = False  # a norm multiplies by 1 + its weight
    expert_width_key: str = "moe_intermediate_size"


@dataclass(frozen=True)
class ReplyFormat:
    end_tokens: tuple[str, ...] = ()  # each ends a reply, though most files name only one
    calls: Literal["json", "tags"] | None = None  # what stands inside <tool_call>, unless the template shows otherwise


@dataclass(frozen=True)
class Architecture:
    name: str  # general.architecture, where there is a GGUF form
    layers: Layers
    transformers: TransformersForm
    gguf: GgufForm | None
    reply: ReplyFormat = field(default_factory=ReplyFormat)
