"""`--flagfile FILE`: flags from a file, one a line, which count as if they stood in its place."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from strata_jax.errors import StrataError
from strata_jax.files import read_text, user_path

_COMMENT = ("#", "//")
_FLAG_AND_VALUE = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?:\s*=\s*|\s+)(?P<value>.*)")
_QUOTED = re.compile(r"""(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)')(?:\s+#.*)?""")
_CONTINUATION = re.compile(r"(?:^|\s)\\$")  # of a command that was pasted from a shell script
# What an unquoted value may not hold, as it could as well be meant as something else.
_AMBIGUOUS = {
    re.compile(r"\s--[A-Za-z]"): "has several flags; write one a line",
    re.compile(r"\s#\s"): "seems to end in a comment; give that a line of its own",
}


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
            yield from expand_flagfiles(list(_words_in(name)), [*inside, path])
        else:
            yield word


def _words_in(name: str) -> Iterator[str]:
    for number, line in enumerate(read_text(name, "flagfile").split("\n"), 1):
        line = _CONTINUATION.sub("", line.strip()).rstrip()
        if not line or line.startswith(_COMMENT):
            continue
        parts = _FLAG_AND_VALUE.fullmatch(line)
        # A line of another form is a switch, or the value of the line before.
        flag, value = (f"{parts['flag']}=", parts["value"]) if parts else ("", line)
        if quoted := _QUOTED.fullmatch(value):
            yield flag + (quoted["double"] or quoted["single"] or "")
            continue
        for pattern, problem in _AMBIGUOUS.items():
            if pattern.search(line):
                raise StrataError(f"line {number} of the flagfile {name} {problem}, or put quotes around the value")
        yield flag + value
