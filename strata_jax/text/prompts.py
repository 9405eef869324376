"""Prompts as users' files and command lines hold them."""

import json
import os
import re

from strata_jax.errors import StrataError
from strata_jax.files import user_path

_NOT_TEXT = re.compile(r"[\x00-\x06\x10-\x19]")  # control characters that not even a terminal's log holds
_ID_FIELD = re.compile(r"[^\s,\[\]()\ufeff]+")


def read_prompt_file(path: str | os.PathLike[str]) -> str:
    """A file's text from UTF-8, UTF-16 or UTF-32, without a byte order mark and with "\\n" for every line ending."""
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise StrataError(f"cannot read the prompt file {path}: {error.strerror or error}") from error
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {encoding.upper()}"
        raise StrataError(f"cannot read the prompt file {path}: {problem}; save it as UTF-8") from error
    # Without a byte order mark, the encoding is known only from the zero bytes of two Latin letters.
    if encoding.endswith(("-le", "-be")) and max(text[:2]) > "\xff":
        raise StrataError(f"cannot read the prompt file {path}: its encoding is unclear; save it as UTF-8")
    if _NOT_TEXT.search(text):
        raise StrataError(f"cannot read the prompt file {path}: it holds control characters; save it as UTF-8 text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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
