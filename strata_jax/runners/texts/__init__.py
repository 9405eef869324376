"""The runners' default texts, written for this project, and reading a user's own in their place."""

import itertools
from pathlib import Path

from strata_jax import Engine, StrataError
from strata_jax.text import read_prompt_file


def _read(path: str | Path | None, default: str) -> str:
    text = read_prompt_file(path or Path(__file__).with_name(default))
    if not text.strip():
        raise StrataError(f"{path} is empty")
    return text


def passage(path: str | None = None) -> str:
    """By default a few hundred tokens of prose, code and arithmetic."""
    return _read(path, "passage.txt")


def questions(path: str | Path | None = None) -> list[str]:
    """One a line."""
    return [line.strip() for line in _read(path, "questions.txt").split("\n") if line.strip()]


def chats(path: str | None = None) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": question}] for question in questions(path)]


def prompt_of_length(engine: Engine, tokens: int) -> list[int]:
    """The passage, cut or repeated."""
    return list(itertools.islice(itertools.cycle(engine.tokenizer.encode(passage())), tokens))
