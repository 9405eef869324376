"""A command's flags, from their descriptions to the values that were given."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

from strata_jax import flag_parser
from strata_jax.flags import Flag

type Given = dict[str, Any]  # only the flags on the command line, by option name


def chosen(given: Given, options: Any) -> Given:
    """The given flags that are fields of an options class."""
    return {field.name: given[field.name] for field in dataclasses.fields(options) if field.name in given}


def defined(flags: Iterable[Flag]) -> flag_parser.Offered:
    values = absl_flags.FlagValues()
    offered: dict[str, absl_flags.Flag[Any]] = {}
    for flag in flags:
        flag.kind.value(flag.name, None, flag.help, flag_values=values)
        offered |= dict.fromkeys(flag.spellings, values[flag.name])
    return offered


def parse(words: Sequence[str], flags: Mapping[str, Flag]) -> Given:
    offered = defined(flags.values())
    flag_parser.parse(words, offered)
    return {flag.name: flag.value for flag in offered.values() if flag.present}
