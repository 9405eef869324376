"""`--flagfile FILE`: flags from a file, one a line, which count as if they stood in its place."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from strata_jax.errors import StrataError
from strata_jax.files import read_text, user_path

_COMMENT = ("#", "//")
_FLAG_AND_VALUE = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?P<separator>\s*=\s*|\s+)(?P<value>.*)")
_QUOTED = re.compile(r"\"([^\"]*)\"|'([^']*)'")


def expand_flagfiles(words: Sequence[str], inside: Sequence[Path] = ()) -> Iterator[str]:
    """`words`, with each flagfile replaced by its flags. `inside` are the flagfiles that led to these words."""
    rest = iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if word == "--":  # what follows is another program's
            yield from (word, *rest)
        elif flag in ("--flagfile", "-flagfile"):
            name = value if equals else next(rest, "")
            if not name:
                raise StrataError("--flagfile needs a value")
            path = user_path(name).resolve()
            if path in inside:
                raise StrataError(f"the flagfile {name} includes itself")
            yield from expand_flagfiles(_words_in(name), [*inside, path])
        else:
            yield word


def _words_in(name: str) -> list[str]:
    words = []
    for number, line in enumerate(read_text(name, "flagfile").split("\n"), 1):
        line = line.strip()
        if not line or line.startswith(_COMMENT):
            continue
        parts = _FLAG_AND_VALUE.fullmatch(line)
        if parts is None:  # a switch, or the value of the line before
            words.append(line)
        elif quoted := _QUOTED.fullmatch(parts["value"]):
            words.append(f"{parts['flag']}={quoted[1] or quoted[2] or ''}")
        elif "=" not in parts["separator"] and re.search(r"(^|\s)--\w", parts["value"]):
            raise StrataError(f"line {number} of the flagfile {name} has several flags; write one a line")
        else:
            words.append(f"{parts['flag']}={parts['value']}")
    return words
