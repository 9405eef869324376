"""Reads the command line of every command and runner. absl checks the values; the spellings and messages are ours."""

import difflib
import shutil
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

from strata_jax.errors import StrataError
from strata_jax.flagfile import expand_flagfiles
from strata_jax.options import flag_name

type Offered = Mapping[str, absl_flags.Flag[Any]]  # by each name that a flag has, with underscores

HELP_FLAGS = ("--help", "-h", "--helpfull", "--helpshort")
FLAGFILE_HELP = "--flagfile FILE reads more flags from a file, one a line."
_HELP_COLUMN = 30


class UnknownFlag(StrataError):
    def __init__(self, written: str, known: Collection[str]) -> None:
        self.written = written
        close = difflib.get_close_matches(_plain(written), known, 1, 0.65)
        super().__init__(f"unknown flag {written}" + (f"; did you mean {flag_name(close[0])}?" if close else ""))


def parse(words: Sequence[str], offered: Offered, *, takes_arguments: bool = False) -> list[str]:
    """Give the `offered` flags their values. Returns the positional arguments, and all that follows `--`."""
    arguments: list[str] = []
    rest = iter(list(expand_flagfiles(words)))
    for word in rest:
        if word == "--" and takes_arguments:
            arguments += rest
        elif word.startswith("-"):
            _read_flag(word, rest, offered)
        elif takes_arguments:
            arguments.append(word)
        else:
            raise StrataError(f"{word!r:.80} follows no flag; put quotes around a value that has spaces")
    return arguments


def find(written: str, offered: Offered) -> absl_flags.Flag[Any] | None:
    """The flag that --main-device, --main_device, --noreuse or --no-reuse names."""
    name = _plain(written)
    if name in offered:
        return offered[name]
    negated = offered.get(name.removeprefix("no").removeprefix("_")) if name.startswith("no") else None
    return negated if negated is not None and negated.boolean else None


def _read_flag(word: str, rest: Iterator[str], offered: Offered) -> None:
    written, equals, value = word.partition("=")
    flag = find(written, offered)
    if flag is None:
        raise UnknownFlag(written, offered)
    is_negated = _plain(written) not in offered
    if is_negated and equals:
        raise StrataError(f"{written} takes no value")
    if flag.boolean and not equals:
        value = "false" if is_negated else "true"
    elif not equals:
        following = next(rest, None)
        if following is None or (following.startswith("--") and find(following.partition("=")[0], offered) is not None):
            raise StrataError(f"{written} needs a value")
        value = following
    try:
        flag.parse(value)
    except absl_flags.IllegalFlagValueError as error:
        raise StrataError(str(error)) from error


def _plain(written: str) -> str:
    return written.lstrip("-").replace("-", "_")


def help_row(label: str, text: str, column: int = _HELP_COLUMN) -> str:
    width = max(60, min(120, shutil.get_terminal_size().columns))
    first = f"  {label} ".ljust(column)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * column, break_on_hyphens=False)
