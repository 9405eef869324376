"""Makes absl flags from a list of descriptions, and reads a command line with them."""

import dataclasses
import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

from strata_jax.errors import StrataError
from strata_jax.flagfile import expand_flagfiles
from strata_jax.flags import Flag, Kind
from strata_jax.options import flag_name

type Given = dict[str, Any]  # only the flags on the command line, by option name


class UnknownFlag(StrataError):
    def __init__(self, written: str, known: Collection[str]) -> None:
        self.written = written
        close = difflib.get_close_matches(_plain(written), known, 1, 0.7)
        super().__init__(f"unknown flag {written}" + (f"; did you mean {flag_name(close[0])}?" if close else ""))


def chosen(given: Given, options: Any) -> Given:
    """The given flags that are fields of an options class."""
    return {field.name: given[field.name] for field in dataclasses.fields(options) if field.name in given}


def _plain(written: str) -> str:
    return written.lstrip("-").replace("-", "_")


def find(written: str, flags: Collection[Flag]) -> tuple[Flag, bool] | None:
    """The flag that --main-device, --main_device, --noreuse or --no-reuse names, and whether it is negated."""
    name = _plain(written)
    for flag in flags:
        if name in flag.spellings:
            return flag, False
        if flag.kind is Kind.SWITCH and name in (f"no{flag.name}", f"no_{flag.name}"):
            return flag, True
    return None


def _as_absl_writes(words: Sequence[str], flags: Collection[Flag]) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        written, equals, value = word.partition("=")
        if not word.startswith("-"):
            raise StrataError(f"{word!r:.80} follows no flag; put quotes around a value that has spaces")
        found = find(written, flags)
        if found is None:
            raise UnknownFlag(written, [spelling for flag in flags for spelling in flag.spellings])
        flag, negated = found
        if flag.kind is Kind.SWITCH:
            yield f"--{'no' * negated}{flag.name}{equals}{value}"
            continue
        following = value if equals else next(rest, None)
        if following is None or (not equals and following.startswith("--") and find(following, flags)):
            raise StrataError(f"{written} needs a value")
        yield f"--{flag.name}={following}"


def parse(words: Sequence[str], flags: Mapping[str, Flag]) -> Given:
    values = absl_flags.FlagValues()
    for flag in flags.values():
        flag.kind.value(flag.name, None, flag.help, flag_values=values)
    try:
        values(["strata-jax", *_as_absl_writes(list(expand_flagfiles(words)), flags.values())])
    except (absl_flags.Error, ValueError) as error:
        raise StrataError(str(error)) from error
    return {name: values[name].value for name in flags if values[name].present}
