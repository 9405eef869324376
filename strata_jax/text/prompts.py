"""Prompts as users' files and command lines hold them."""

import os
import re

from strata_jax.errors import StrataError
from strata_jax.files import read_text

_ID_FIELD = re.compile(r"[^\s,\[\]()\ufeff]+")


def read_prompt_file(path: str | os.PathLike[str]) -> str:
    """A file's text from UTF-8, UTF-16 or UTF-32, without a byte order mark and with "\\n" for every line ending."""
    return read_text(path, "prompt file")


def parse_ids(text: str) -> list[int]:
    """Token ids separated by commas or whitespace, with or without brackets."""
    fields = _ID_FIELD.findall(text)
    for field in fields:
        if not re.fullmatch(r"[0-9]{1,10}", field):
            raise StrataError(f"{field[:40]!r} is not a token id; give whole numbers separated by commas or spaces")
    if not fields:
        raise StrataError(f"there are no token ids in {text[:40]!r}")
    if gap := re.search(r"(?:^|[,\[(])\s*,", text):
        raise StrataError(f"a token id is missing in {text[max(gap.start() - 10, 0) :][:40]!r}")
    return [int(field) for field in fields]
