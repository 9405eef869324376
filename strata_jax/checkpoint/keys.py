"""Every GGUF key that we know: those we honour, those we refuse, and those that cannot matter.

A key that is not here is logged. In a pattern, ARCH stands for the architecture's name and * for any text.
"""

import fnmatch
import logging
import reprlib
from dataclasses import dataclass
from typing import Any

from strata_jax.checkpoint.fields import Fields
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Honoured:
    """The loader reads it, and refuses a value that it cannot follow."""


@dataclass(frozen=True)
class Refused:
    """It would change the answers, so the file is refused, unless its value changes nothing."""

    feature: str
    neutral: tuple[Any, ...] = ()  # for a list, each item must be one of these


@dataclass(frozen=True)
class Declined:
    """A suggestion that we do not follow, and that changes no logit. The file opens, with a warning that names it."""

    neutral: tuple[Any, ...] = ()
    instead: str = "sampling goes on without it"


@dataclass(frozen=True)
class Inert:
    reason: str


type Rule = Honoured | Refused | Declined | Inert

# The first pattern that matches decides.
KEYS: dict[Rule, tuple[str, ...]] = {
    Honoured(): (
        *("general.architecture", "general.alignment", "general.type"),
        *("split.no", "split.count", "split.tensors.count"),
        *("ARCH.block_count", "ARCH.nextn_predict_layers", "ARCH.context_length"),
        *("ARCH.embedding_length", "ARCH.embedding_length_out", "ARCH.feed_forward_length"),
        *("ARCH.embedding_scale", "ARCH.residual_scale", "ARCH.logit_scale"),
        # Attention
        *("ARCH.attention.head_count", "ARCH.attention.head_count_kv", "ARCH.attention.scale"),
        *("ARCH.attention.key_length", "ARCH.attention.value_length", "ARCH.attention.layer_norm_rms_epsilon"),
        *("ARCH.attention.indexer.head_count", "ARCH.attention.indexer.key_length", "ARCH.attention.indexer.top_k"),
        "ARCH.attention.compress_ratios",
        # RoPE
        *("ARCH.rope.dimension_count", "ARCH.rope.freq_base", "ARCH.rope.scale_linear"),
        *("ARCH.rope.scaling.type", "ARCH.rope.scaling.factor", "ARCH.rope.scaling.original_context_length"),
        *("ARCH.rope.scaling.attn_factor", "ARCH.rope.scaling.finetuned", "ARCH.rope.scaling.yarn_attn_factor"),
        *("ARCH.rope.scaling.yarn_beta_fast", "ARCH.rope.scaling.yarn_beta_slow", "ARCH.rope.scaling.yarn_truncate"),
        *("ARCH.rope.dimension_sections", "ARCH.rope.mrope_section", "ARCH.mrope_sections"),
        # A picture encoder in the model's file
        *("ARCH.vision.attention.head_count", "ARCH.vision.attention.layer_norm_epsilon", "ARCH.vision.rope.freq_base"),
        *("ARCH.vision.image_mean", "ARCH.vision.image_std", "ARCH.vision.block_count"),
        "ARCH.vision.spatial_merge_size",
        # DeltaNet
        *("ARCH.full_attention_interval", "ARCH.attention.recurrent_layers", "ARCH.ssm.v_head_reordered"),
        *("ARCH.ssm.conv_kernel", "ARCH.ssm.state_size", "ARCH.ssm.inner_size"),
        *("ARCH.ssm.group_count", "ARCH.ssm.time_step_rank"),
        # Experts
        *("ARCH.expert_count", "ARCH.expert_used_count"),
        *("ARCH.expert_feed_forward_length", "ARCH.expert_shared_feed_forward_length"),
        # Hyper-connections and the n-gram table
        *("ARCH.hyper_connection.count", "ARCH.hyper_connection.low_rank", "ARCH.embedding_length_per_layer_input"),
        *("ARCH.ple.layers", "ARCH.ple.ngram_size", "ARCH.ple.heads_per_ngram", "ARCH.ple.conv_kernel"),
        *("ARCH.ple.eos_token_id", "ARCH.ple.layer_multipliers", "ARCH.ple.head_offsets", "ARCH.ple.head_vocab_sizes"),
        # The tokenizer
        *("tokenizer.ggml.model", "tokenizer.ggml.pre", "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"),
        *("tokenizer.ggml.merges", "tokenizer.ggml.scores", "tokenizer.ggml.normalizer.nfc"),
        *("tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token", "tokenizer.ggml.add_space_prefix"),
        *("tokenizer.ggml.bos_token_id", "tokenizer.ggml.unknown_token_id", "tokenizer.ggml.metaspace.prepend_scheme"),
        *("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eos_token_ids"),
        *("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"),
        *("tokenizer.ggml.fim_pad_token_id", "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id"),
        *("tokenizer.chat_template", "tokenizer.chat_template.tool_use"),
        # Sampling
        *("general.sampling.temp", "general.sampling.top_k", "general.sampling.top_p", "general.sampling.min_p"),
        "general.sampling.penalty_repeat",
    ),
    Refused("Hadamard-rotated weights"): ("prism.hadamard.*",),
    Refused("an adapter"): ("adapter.*", "ARCH.adapters.*"),
    Refused("attention to later tokens", (True,)): ("ARCH.attention.causal",),
    Refused("pooled embeddings in place of text", (0, -1)): ("ARCH.pooling_type",),
    Refused("a classifier"): ("ARCH.classifier.*", "ARCH.decision.*"),
    Refused("classifier-free guidance", (0,)): ("ARCH.classifier_free_guidance",),
    Refused("a sliding window", (0,)): ("ARCH.attention.sliding_window",),
    Refused("ALiBi", (0,)): ("ARCH.attention.max_alibi_bias",),
    Refused("capped logits", (0,)): ("ARCH.*_logit_softcapping", "ARCH.final_logit_sigmoid_capping"),
    Refused("clamped activations", (0,)): ("ARCH.attention.clamp_kqv", "ARCH.attention.qk_clip", "ARCH.swiglu_clamp*"),
    Refused("another activation than SiLU", ("silu", "swish", "swiglu")): ("ARCH.hidden_activation",),
    Refused("layers without RoPE", (True,)): ("ARCH.attention.rope_pattern",),
    Refused("another order of RoPE's sections", ("tyxz",)): ("ARCH.rope.section_order",),
    Refused("NTK scaling of RoPE", (0,)): ("ARCH.rope.scaling.alpha",),
    Refused("DeepSeek's YaRN", (0,)): ("ARCH.rope.scaling.yarn_log_multiplier",),
    Refused("partial YaRN", (1,)): ("ARCH.rope.scaling.yarn_ext_factor",),
    Refused("routing by groups", (0, 1)): ("ARCH.expert_group_count", "ARCH.expert_group_used_count"),
    Refused("another router than softmax", (1,)): ("ARCH.expert_gating_func",),
    Refused("scaled expert weights", (0, 1)): ("ARCH.expert_weights_scale",),
    Refused("expert weights that do not sum to 1", (True,)): ("ARCH.expert_weights_norm", "ARCH.norm_top_k_prob"),
    Refused("dense layers among those with experts", (0,)): ("ARCH.leading_dense_block_count",),
    Refused("tokens that may not be sampled"): ("tokenizer.ggml.suppress_tokens",),
    Refused("a tokenizer that rewrites text", (False,)): (
        *("tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"),
        *("tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.dna_auto_tags"),
    ),
    Declined((False,), "spaces before punctuation stay as the model wrote them"): ("tokenizer.ggml.clean_spaces",),
    Declined((0,)): ("general.sampling.mirostat", "general.sampling.xtc_probability"),
    Declined((-1, 0)): ("general.sampling.penalty_last_n",),  # our penalty looks at the whole text, or is off
    Inert("it tunes a sampler that is declined"): ("general.sampling.mirostat_*", "general.sampling.xtc_threshold"),
    Declined(): ("general.sampling.*",),
    Inert("it describes the file"): ("general.*", "quantize.*", "ARCH.nextn_shared_target_tensors"),
    Inert("the tensors say the same"): ("ARCH.vocab_size", "ARCH.expert_shared_count"),
    Inert("the vocabulary or the picture encoder's tensors say the same"): (
        *("ARCH.vision*", "ARCH.image_token_id", "ARCH.ple.image_token_id", "ARCH.n_deepstack_layers"),
    ),
    Inert("the architecture says the same"): ("ARCH.*mrope_interleaved",),
    Inert("it concerns layers that are refused or absent"): ("ARCH.*_swa", "ARCH.attention.sliding_window_pattern"),
    Inert("it concerns tokenizer models that are refused"): (
        *("tokenizer.ggml.precompiled_charsmap", "tokenizer.ggml.token_type_count", "tokenizer.rwkv.world"),
    ),
    Inert("it repeats the tokenizer's other keys"): ("tokenizer.huggingface.json", "tokenizer.chat_templates"),
    Inert("it is for padding, infilling, ranking or another task than chat"): (
        *("tokenizer.ggml.*_token_id", "tokenizer.ggml.add_sep_token", "tokenizer.ggml.add_padding_token"),
        "tokenizer.chat_template.*",
    ),
}


def rule_for(key: str, architecture: str) -> Rule | None:
    general = "ARCH" + key.removeprefix(architecture) if key.startswith(f"{architecture}.") else key
    for rule, patterns in KEYS.items():
        if any(fnmatch.fnmatchcase(general, pattern) for pattern in patterns):
            return rule
    return None


def check_keys(metadata: Fields, architecture: str) -> None:
    """Refuse a file with a key that we cannot honour, and log the keys that we do not know."""
    unknown = []
    for key, value in metadata.values.items():
        items = value if isinstance(value, list) else [value]
        match rule_for(key, architecture):
            case None:
                unknown.append(key[:80])
            case Refused(feature, neutral) if any(item not in neutral for item in items):
                raise StrataError(f"{_shown(key, value)} is not supported: it asks for {feature}")
            case Declined(neutral, instead) if any(item not in neutral for item in items):
                logger.warning("%s is not supported; %s", _shown(key, value), instead)
    if unknown:
        logger.warning("the file has unknown keys, which have no effect here: %s", ", ".join(map(repr, unknown)))


def _shown(key: str, value: Any) -> str:
    return f"{repr(key[:80])[1:-1]} = {reprlib.repr(value)}"
