"""Users' paths, and writing files so that a reader sees the old contents or the new, never a part."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from strata_jax.errors import StrataError


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder: a shell does not expand it in --flag=~/file, and Python never does."""
    return Path(os.path.expanduser(path))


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
