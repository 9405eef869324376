"""The code blocks of the README and the manual."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<fenced>(?:.*\n)*?)```|(?<=\n\n)(?P<indented>(?:    .*\n)+)", re.M)
_COMMAND = re.compile(r"(strata-jax|python|pip) |scripts/")
_OPTIONAL = re.compile(r" \[[^\]]*\]")
_CHOICE = re.compile(r"\((--[^|)]*)\|[^)]*\)")


class Block(NamedTuple):
    page: str
    language: str  # empty if it is indented
    text: str


BLOCKS = [
    Block(path.name, found["language"] or "", found["fenced"] or found["indented"])
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for found in _BLOCK.finditer(path.read_text("utf-8"))
]


def commands_in(block):
    """Of a synopsis, the shortest form."""
    lines = (line.strip() for line in block.text.replace("\\\n", " ").splitlines() if not block.language)
    plain = (_CHOICE.sub(r"\1", _OPTIONAL.sub("", line)) for line in lines if _COMMAND.match(line))
    return tuple(shlex.join(shlex.split(line, comments=True)) for line in plain)
