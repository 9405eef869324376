"""A model in a Hugging Face folder."""

import logging
from pathlib import Path

from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer, StoredFolder
from strata_jax.checkpoint.encoder_search import with_folder_encoder
from strata_jax.checkpoint.fields import Fields, parse_json, read_json
from strata_jax.checkpoint.hf_config import architecture_of, config_from_hf, text_settings, token_ids
from strata_jax.checkpoint.hf_tensors import draft_from_hf, quantized, trunk_from_hf
from strata_jax.checkpoint.safetensors_file import read_safetensors, weight_files
from strata_jax.checkpoint.storage import Folder
from strata_jax.checkpoint.vocabulary import Vocabulary
from strata_jax.errors import StrataError
from strata_jax.files import read_text

logger = logging.getLogger(__name__)

ROTATION = "hadamard_packing.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")
_DECLINED_SAMPLING = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size")


def read_settings(folder: Path) -> Fields:
    """The language model's part of config.json, for an architecture that we run."""
    if not (folder / "config.json").exists():
        hint = "; to run a GGUF, name the file itself" if any(folder.glob("*.gguf")) else ""
        raise StrataError(f"there is no config.json{hint}")
    settings = text_settings(read_json(folder / "config.json"))
    architecture_of(settings)
    return settings


def open_folder(
    folder: Path, weights: Folder, name: str, type: str | None, *, find_encoder: bool
) -> tuple[Checkpoint, DraftLayer | None]:
    """`folder` has the settings and the tokenizer. The `weights` lie there too, or are still on the hub."""
    settings, generation = read_settings(folder), read_json(folder / "generation_config.json")
    stored = read_safetensors(weights, weight_files(folder, weights))
    if (folder / ROTATION).exists():
        raise StrataError(f"{ROTATION} is not supported: it asks for Hadamard-rotated weights")
    config = config_from_hf(settings, stored)
    tensors = trunk_from_hf(stored, config)
    if settings.get("tie_word_embeddings"):
        tensors.pop("output", None)
    elif "output" not in tensors:
        raise StrataError("tensor lm_head is missing, and tie_word_embeddings is not set")
    draft = quantized(draft_from_hf(stored, config), type)
    checkpoint = Checkpoint(
        name=name,
        config=config,
        tensors=quantized(tensors, type),
        vocabulary=_vocabulary(folder, config, settings, generation),
        sampling=_sampling(generation),
        stored=StoredFolder(settings, draft),
    )
    if find_encoder:
        checkpoint = with_folder_encoder(checkpoint, folder, stored)
    return checkpoint, DraftLayer(draft, name) if draft else None


def _sampling(generation: Fields) -> dict[str, float]:
    for key in filter(generation.get, _DECLINED_SAMPLING):
        logger.warning("%s in generation_config.json is not supported; sampling goes on without it", key)
    return generation.numbers(**{key: key for key in _SAMPLING})


def _vocabulary(folder: Path, config: ModelConfig, settings: Fields, generation: Fields) -> Vocabulary:
    source, options = _optional_text(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    tokenizer = parse_json(source or "{}", "tokenizer.json")
    added = [Fields(token) for token in tokenizer.items("added_tokens", dict, default=[])]
    special = {token.text("content"): token.integer("id", low=0) for token in added}

    def ids(kind: str, *also: str) -> list[int]:
        key = f"{kind}_token"
        token = options.child(key).text("content") if isinstance(options.get(key), dict) else options.text(key, "")
        found = [special[token]] if token in special else []
        found += token_ids(generation, f"{key}_id") + token_ids(settings, f"{key}_id")
        found += [special[token] for token in also if token in special]
        if outside := [i for i in found if not 0 <= i < config.vocab]:
            logger.warning("ignoring %s_id %s: the model has %d tokens", key, outside[0], config.vocab)
        return [i for i in dict.fromkeys(found) if i not in outside]

    return Vocabulary(
        tokenizer_json=source,
        bos_id=next(iter(ids("bos")), None),
        end_ids=tuple(ids("eos", *ARCHITECTURES[config.architecture].reply.end_tokens)),
        add_bos=bool(options.get("add_bos_token", _starts_with_special(tokenizer.child("post_processor")))),
        chat_template=_optional_text(folder / "chat_template.jinja") or _chat_template(folder, options, "default"),
        tool_template=_optional_text(folder / TOOL_TEMPLATE) or _chat_template(folder, options, "tool_use"),
        add_eos=options.switch("add_eos_token", False),
    )


def _starts_with_special(processor: Fields) -> bool:
    """Whether the tokenizer's own post-processing puts a token in front of every text."""
    steps = [processor, *map(Fields, processor.items("processors", dict, default=[]))]
    return any("SpecialToken" in piece for step in steps for piece in step.items("single", dict, default=[])[:1])


def _chat_template(folder: Path, options: Fields, name: str) -> str | None:
    if "chat_template" not in options:
        options = read_json(folder / "chat_template.json")
    if not isinstance(options.get("chat_template"), list):
        return (options.text("chat_template", "") or None) if name == "default" else None
    named = map(Fields, options.items("chat_template", dict))
    return next((entry.text("template") for entry in named if entry.get("name") == name), None)


def _optional_text(path: Path) -> str | None:
    return read_text(path, "file") if path.exists() else None
