"""Users' paths and text files, and the one way in which a file is written."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from strata_jax.errors import StrataError

type PathLike = str | os.PathLike[str]

_NOT_TEXT = re.compile(r"[\x00-\x06\x10-\x19]")  # control characters that not even a terminal's log holds
_STATED_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # the default, and those of a byte order mark
_BYTES_THAT_SHOW_A_KIND = 1 << 20


def user_path(path: PathLike) -> Path:
    """With ~ as the home folder: a shell does not expand it in --flag=~/file, and Python never does."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    """Ours in the user's. All in it can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "strata-jax"


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte order mark states, with "\\n" for every line ending. Raises ValueError with the cause."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not valid {error.encoding.upper()}") from error
    if encoding not in _STATED_ENCODINGS or _NOT_TEXT.search(text):
        raise ValueError("it holds control characters")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike, what: str) -> str:
    """`what` is the file's name in a message, such as "prompt file"."""
    try:
        return decode_text(user_path(path).read_bytes())
    except OSError as error:
        raise StrataError(f"cannot read the {what} {path}: {error.strerror or error}") from error
    except ValueError as error:
        raise StrataError(f"cannot read the {what} {path}: {error}; save it as UTF-8 text") from error


class FileKind(NamedTuple):
    """What an output is. It replaces only an empty file, or an earlier one of its kind."""

    name: str  # as in "is not an expert profile"
    signature: bytes  # a regular expression that matches the beginning of such a file

    def describes(self, path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(self.signature, file.read(_BYTES_THAT_SHOW_A_KIND), re.DOTALL) is not None


OWN_FILE = FileKind("a file of ours", rb"")  # for a name that no user gives, such as a hash in a cache


def check_output(path: PathLike, kind: FileKind, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse a path where writing would fail, or destroy something. Call it before work that takes long."""
    target = _resolved(path)
    with _writing(path):
        if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
            raise StrataError(f"cannot write {path}: it must be in a folder that exists and can be written to")
        if not user_path(path).exists():
            return
        if not target.is_file():
            raise StrataError(f"cannot write {path}: it is a folder, a pipe or a device, not a file")
        if any(os.path.exists(each) and target.samefile(each) for each in map(user_path, inputs)):
            raise StrataError(f"will not replace {path}, which is also an input; write to another file")
        if target.stat().st_size and not kind.describes(target):
            raise StrataError(f"will not replace {path}, which is not {kind.name}; write to another file, or delete it")
        if not os.access(target, os.W_OK):
            raise StrataError(f"will not replace {path}, which is read-only")


@contextlib.contextmanager
def atomic_path(path: PathLike, kind: FileKind) -> Iterator[Path]:
    """Yield a temporary sibling of `path` to write to; it replaces `path` if the block ends without an error.

    A reader sees the old contents or the new, never a part. A file that is replaced keeps its mode.
    """
    check_output(path, kind)
    target = _resolved(path)
    temporary = target.with_name(f".{target.stem[:50]}.{secrets.token_hex(4)}{target.suffix}")
    try:
        with _writing(path):
            if target.exists():
                temporary.touch(mode=0o600)  # the new contents may be as private as the old
            yield temporary
            if target.exists():
                _prepare_replacement(temporary, target)
            temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_text(path: PathLike, text: str, kind: FileKind) -> None:
    with atomic_path(path, kind) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _prepare_replacement(new: Path, old: Path) -> None:
    with new.open("rb") as file:
        os.fsync(file.fileno())  # or a power cut could leave neither of the two
    owner = old.stat()
    with contextlib.suppress(OSError):  # only root may give a file away
        os.chown(new, owner.st_uid, owner.st_gid)
    shutil.copymode(old, new)


def _resolved(path: PathLike) -> Path:
    """A symbolic link stays, and its file is replaced."""
    return Path(os.path.realpath(user_path(path)))


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StrataError(f"cannot write {path}: {error.strerror or error}") from error
