"""The vocabularies that the text tests share."""

import dataclasses
import functools
import json
from pathlib import Path

import huggingface_hub
import hypothesis
import numpy as np

from strata_jax.checkpoint.vocabulary import CONTROL, USER_DEFINED, Vocabulary
from strata_jax.text import Tokenizer

HERE = Path(__file__).parent
GOLDEN = json.loads((HERE / "golden.json").read_text())
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SIZE = 49_200  # of the logits; models pad their vocabularies
MODELS = {
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
}

seeded = hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=150)


def allowed(grammar):
    """A mask over the vocabulary."""
    return np.unpackbits(grammar.look_ahead([])[0].view(np.uint8), count=SIZE, bitorder="little").view(np.bool_)


def hub_text(repo, name):
    cached = huggingface_hub.try_to_load_from_cache(repo, name)
    return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repo, name)).read_text("utf-8")


@functools.cache
def vocabulary(model, form="gguf"):
    """A real model's, as a folder ("json") or a GGUF gives it. "tagged" is SmolLM2's with Qwen's tags and format."""
    if model == "tagged":
        base = vocabulary("smollm")
        return dataclasses.replace(
            base,
            tokens=[*base.tokens, *TAGS],
            token_types=[*base.token_types, *[USER_DEFINED] * len(TAGS)],
            chat_template=(HERE / "tagged.jinja").read_text(),
        )
    repo, pre = MODELS[model]
    source, config = hub_text(repo, "tokenizer.json"), json.loads(hub_text(repo, "tokenizer_config.json"))
    described = json.loads(source)
    added = {token["content"]: token["id"] for token in described["added_tokens"]}
    ids = described["model"]["vocab"] | added
    common = {
        "bos_id": ids[config["bos_token"]],
        "end_ids": (ids[config["eos_token"]],),
        "chat_template": config["chat_template"],
    }
    if form == "json":
        return Vocabulary(tokenizer_json=source, **common)
    tokens = sorted(ids, key=ids.get)
    types = [CONTROL if token in added else 1 for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    return Vocabulary(model="gpt2", pre=pre, tokens=tokens, token_types=types, merges=merges, **common)


@functools.cache
def tokenizer(model, form="gguf"):
    return Tokenizer(vocabulary(model, form))
