"""Users' paths and text files, and writing files so that a reader sees the old contents or the new, never a part."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from strata_jax.errors import StrataError

_NOT_TEXT = re.compile(r"[\x00-\x06\x10-\x19]")  # control characters that not even a terminal's log holds


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder: a shell does not expand it in --flag=~/file, and Python never does."""
    return Path(os.path.expanduser(path))


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """A file's text from UTF-8, UTF-16 or UTF-32, without a byte order mark and with "\\n" for every line ending."""
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise StrataError(f"cannot read the {what} {path}: {error.strerror or error}") from error
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {encoding.upper()}"
        raise StrataError(f"cannot read the {what} {path}: {problem}; save it as UTF-8") from error
    # Without a byte order mark, the encoding is known only from the zero bytes of two Latin letters.
    if encoding.endswith(("-le", "-be")) and max(text[:2]) > "\xff":
        raise StrataError(f"cannot read the {what} {path}: its encoding is unclear; save it as UTF-8")
    if _NOT_TEXT.search(text):
        raise StrataError(f"cannot read the {what} {path}: it holds control characters; save it as UTF-8 text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary sibling of `path` to write to; it replaces `path` if the block ends without an error."""
    target = Path(os.path.realpath(user_path(path)))  # a symbolic link stays, and its file is replaced
    temporary = target.with_name(f".{target.stem}.{secrets.token_hex(4)}{target.suffix}")
    try:
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise StrataError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
