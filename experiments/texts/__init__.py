"""The runners' default texts, written for this project, and reading a user's own in their place."""

import itertools
from pathlib import Path

from strata_jax import Engine, StrataError


def _read(path: str | None, default: str) -> str:
    try:
        text = Path(path or Path(__file__).with_name(default)).read_text(encoding="utf-8")
    except OSError as error:
        raise StrataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StrataError(f"{path} is not UTF-8 text") from error
    if not text.strip():
        raise StrataError(f"{path} is empty")
    return text


def passage(path: str | None = None) -> str:
    """By default a few hundred tokens of prose, code and arithmetic."""
    return _read(path, "passage.txt")


def chats(path: str | None = None) -> list[list[dict[str, str]]]:
    """A one-message conversation for each line."""
    return [[{"role": "user", "content": line}] for line in _read(path, "questions.txt").splitlines() if line.strip()]


def prompt_of_length(engine: Engine, tokens: int) -> list[int]:
    """The passage, cut or repeated."""
    return list(itertools.islice(itertools.cycle(engine.tokenizer.encode(passage())), tokens))
