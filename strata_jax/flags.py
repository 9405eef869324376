"""Describes the fields of an options class as flags."""

import dataclasses
import enum
from typing import Any, NamedTuple

from absl import flags as absl_flags

from strata_jax.options import flag_name

_SPELLINGS = {"max_new_tokens": ("max_new",), "batch": ("batch", "slots")}  # the first is shown
_SIZES = {"reuse_memory", "max_body"}


class Kind(enum.Enum):
    VALUE = enum.member(absl_flags.DEFINE_string)
    SWITCH = enum.member(absl_flags.DEFINE_boolean)
    REPEATED = enum.member(absl_flags.DEFINE_multi_string)


class Flag(NamedTuple):
    name: str
    help: str
    kind: Kind = Kind.VALUE
    default: str = ""  # as shown; the value itself stays with the option

    @property
    def spellings(self) -> tuple[str, ...]:
        return _SPELLINGS.get(self.name, (self.name,))

    @property
    def shown(self) -> str:
        return flag_name(self.spellings[0])


def flags_of(options: Any) -> dict[str, Flag]:
    """A flag for each field of an options class. Values stay text, for that class to check."""

    def described(field: dataclasses.Field[Any]) -> Flag:
        name, text = field.name, field.metadata["help"]
        default: Any = field.default
        if field.type in (bool, bool | None):
            return Flag(name, text, Kind.SWITCH, {True: "on", False: "off", None: ""}[default])
        if isinstance(default, tuple):
            return Flag(name, f"{text} May be repeated.", Kind.REPEATED)
        shown = (
            f"{default >> 20}MiB"
            if name in _SIZES and isinstance(default, int)
            else ""
            if default is None
            else str(default)
        )
        return Flag(name, text, Kind.VALUE, shown)

    return {field.name: described(field) for field in dataclasses.fields(options)}
