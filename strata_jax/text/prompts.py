"""Prompts as users' files and command lines hold them."""

import codecs
import os
import re
from pathlib import Path

from strata_jax.errors import StrataError

_BOMS = {  # UTF-32's come first because one of them begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile(r"[\x00-\x06\x10-\x19]")  # control characters that not even a terminal's log holds
_ID_FIELD = re.compile(r"[^\s,\[\]()\ufeff]+")


def read_prompt_file(path: str | os.PathLike[str]) -> str:
    """A file's text from UTF-8, UTF-16 or UTF-32, without a byte order mark and with "\\n" for every line ending."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise StrataError(f"cannot read the prompt file {path}: {error.strerror or error}") from error
    encoding = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None) or _unmarked_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {encoding.upper()}"
        raise StrataError(f"cannot read the prompt file {path}: {problem}; save it as UTF-8") from error
    if _NOT_TEXT.search(text):
        raise StrataError(f"cannot read the prompt file {path}: it holds control characters; save it as UTF-8 text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unmarked_encoding(data: bytes) -> str:
    """UTF-8 text has no zero bytes. Of the wide encodings, the right one shows spaces, lines or mostly ASCII."""
    if b"\0" not in data:
        return "utf-8"
    narrow = data.replace(b"\0", b"").decode(errors="replace")
    stray_zeros = "\ufffd" not in narrow and not _NOT_TEXT.search(narrow)  # in UTF-8; one after a space is a wide space
    plausible = []
    for encoding in _BOMS.values():
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if _NOT_TEXT.search(text):
            continue
        if encoding.startswith("utf-32"):  # too few byte patterns are valid for this to be chance
            return encoding
        if (re.search(r"[ \r\n]", text) and not stray_zeros) or 2 * len(text.encode("ascii", errors="ignore")) > len(
            text
        ):
            plausible.append(encoding)
    return plausible[0] if len(plausible) == 1 else "utf-8"  # no guessing: read as UTF-8, the file is refused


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
