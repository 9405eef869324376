"""A model in a Hugging Face folder."""

import logging
from pathlib import Path

from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer
from strata_jax.checkpoint.fields import Fields, parse_json, read_json
from strata_jax.checkpoint.hf_config import architecture_of, config_from_hf, text_settings, token_ids
from strata_jax.checkpoint.hf_tensors import draft_from_hf, quantized, trunk_from_hf
from strata_jax.checkpoint.safetensors_file import read_safetensors, weight_files
from strata_jax.checkpoint.vocabulary import QWEN_END_TOKENS, Vocabulary
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)


def read_settings(folder: Path) -> Fields:
    """The language model's part of config.json, for an architecture that we run."""
    if not (folder / "config.json").exists():
        hint = "; to run a GGUF, name the file itself" if any(folder.glob("*.gguf")) else ""
        raise StrataError(f"there is no config.json{hint}")
    settings = text_settings(read_json(folder / "config.json"))
    architecture_of(settings)
    return settings


def open_folder(folder: Path, name: str, type: str | None) -> tuple[Checkpoint, DraftLayer | None]:
    settings, generation = read_settings(folder), read_json(folder / "generation_config.json")
    stored = read_safetensors(*(folder / file for file in weight_files(folder)))
    config = config_from_hf(settings, stored)
    tensors = trunk_from_hf(stored, config)
    if settings.get("tie_word_embeddings"):
        tensors.pop("output", None)
    elif "output" not in tensors:
        raise StrataError("tensor lm_head is missing, and tie_word_embeddings is not set")
    checkpoint = Checkpoint(
        name=name,
        config=config,
        tensors=quantized(tensors, type),
        vocabulary=_vocabulary(folder, config, settings, generation),
        sampling=generation.numbers(temperature="temperature", top_p="top_p", top_k="top_k"),
    )
    draft = quantized(draft_from_hf(stored, config), type)
    return checkpoint, DraftLayer(draft, name) if draft else None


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
        end_ids=tuple(ids("eos", *(QWEN_END_TOKENS if config.architecture.startswith("qwen") else ()))),
        add_bos=bool(options.get("add_bos_token", _starts_with_special(tokenizer.child("post_processor")))),
        chat_template=_optional_text(folder / "chat_template.jinja") or _chat_template(folder, options),
    )


def _starts_with_special(processor: Fields) -> bool:
    """Whether the tokenizer's own post-processing puts a token in front of every text."""
    steps = [processor, *map(Fields, processor.items("processors", dict, default=[]))]
    return any("SpecialToken" in piece for step in steps for piece in step.items("single", dict, default=[])[:1])


def _chat_template(folder: Path, options: Fields) -> str | None:
    if "chat_template" not in options:
        options = read_json(folder / "chat_template.json")
    if not isinstance(options.get("chat_template"), list):
        return options.text("chat_template", "") or None
    named = map(Fields, options.items("chat_template", dict))
    return next((entry.text("template") for entry in named if entry.get("name") == "default"), None)


def _optional_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path.exists() else None
    except UnicodeDecodeError as error:
        raise StrataError(f"{path.name} is not UTF-8 text") from error
