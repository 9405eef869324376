"""What an option accepts, as types that pydantic validates. A flag's text and a Python value read alike."""

import dataclasses
import functools
import numbers
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, Json, TypeAdapter, ValidationError

from strata_jax.errors import StrataError

# pydantic's ByteSize would read "1,5GB" as one byte, and refuses "12G".
_SIZE = re.compile(r"\s*(?P<number>\d{1,30}(\.\d+)?)\s*((?P<prefix>[kmgt])(?P<binary>i)?b?|b)?\s*", re.IGNORECASE)
_DIGITS = re.compile(r"\s*-?\d{1,30}\s*")
_THOUSANDS = re.compile(r"\s*(?P<number>\d{1,20})\s*k\s*", re.IGNORECASE)


def flag_name(option: str) -> str:
    return "--max-new" if option == "max_new_tokens" else "--" + option.replace("_", "-")


class Check:
    """A type with pydantic's annotations, and the words for it that follow "must be" in a message."""

    def __init__(self, wanted: str, kind: Any, *annotations: Any) -> None:
        self.wanted = wanted
        self.kind: Any = Annotated[kind, *annotations] if annotations else kind

    @functools.cached_property
    def validate(self) -> Callable[[Any], Any]:
        """Gives a value in its one form. Built at first use, as a program sets few of the options."""
        return TypeAdapter(self.kind).validate_python


def _only_if(holds: Callable[[Any], bool]) -> BeforeValidator:
    def checked(value: Any) -> Any:
        if not holds(value):
            raise ValueError
        return value

    return BeforeValidator(checked)


def such_that(holds: Callable[[Any], bool], wanted: str) -> Check:
    return Check(wanted, Any, _only_if(holds))


def either(wanted: str, *checks: Check) -> Check:
    union = functools.reduce(operator.or_, (check.kind for check in checks))
    return Check(wanted, union, Field(union_mode="left_to_right"))


def _as_int(value: Any) -> Any:
    """Digits and NumPy's integers. pydantic's own conversion would also take True, 2.0 and "1_0"."""
    is_digits = isinstance(value, str) and _DIGITS.fullmatch(value)
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return int(value) if is_digits or is_integer else value


def whole(low: int, high: int | None = None) -> Check:
    wanted = f"a whole number from {low} " + ("up" if high is None else f"to {high}")
    return Check(wanted, int, Field(strict=True, ge=low, le=high), BeforeValidator(_as_int))


def real(low: float, high: float, *, above: bool = False) -> Check:
    wanted = f"a number {'above' if above else 'from'} {low:g} and up to {high:g}"
    bounds = Field(gt=low, le=high) if above else Field(ge=low, le=high)
    from_text = BeforeValidator(lambda value: float(value) if isinstance(value, str) else value)  # in any script
    return Check(wanted, float, bounds, from_text, _only_if(lambda value: not isinstance(value, bool)))


def one_of(*choices: str) -> Check:
    """In any case."""
    return Check("one of " + ", ".join(choices), Literal[choices], BeforeValidator(lambda value: str(value).lower()))


def word_or(words: Sequence[str], check: Check) -> Check:
    named = Check(", ".join(words), Literal[tuple(words)])
    return either(f"{named.wanted} or {check.wanted}", named, check)


def auto_or(check: Check) -> Check:
    return word_or(["auto"], check)


def repeated(check: Check) -> Check:
    """A tuple, from one value or a list of them."""
    listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
    return Check(check.wanted, tuple[check.kind, ...], Field(fail_fast=True), listed)  # type: ignore[name-defined]


def comma_separated(check: Check) -> Check:
    """A tuple that is not empty, from one value, a sequence, or text with commas."""

    def listed(value: Any) -> Any:
        if isinstance(value, str):
            return value.split(",")
        return list(value) if isinstance(value, Sequence) else value

    return Check(check.wanted, repeated(check).kind, Field(min_length=1), BeforeValidator(listed))


def mapping(wanted: str, keys: Check, values: Check, *, most: int) -> Check:
    """A dict, from a mapping or its JSON. One with too many items is refused before they are looked at."""
    few = such_that(lambda value: isinstance(value, Mapping) and len(value) <= most, wanted)
    given = either(wanted, few, Check(wanted, few.kind, Json))
    items = Check(wanted, dict[keys.kind, values.kind])  # type: ignore[name-defined]
    return Check(wanted, given.kind, AfterValidator(lambda value: items.validate(value)))


def _bytes_in(size: Any) -> int:
    if not (parts := _SIZE.fullmatch(str(size))):
        raise ValueError
    power = "kmgt".index(parts["prefix"].lower()) + 1 if parts["prefix"] else 0
    return int(float(parts["number"]) * (1024 if parts["binary"] else 1000) ** power)


def _without_thousands(value: Any) -> Any:
    parts = isinstance(value, str) and _THOUSANDS.fullmatch(value)
    return 1024 * int(parts["number"]) if parts else value


ANYTHING = Check("anything", Any)
TEXT = Check("text", Any, AfterValidator(str))
# pydantic alone would take "no" and "on".
SWITCH = Check("true or false", bool, _only_if(lambda value: not isinstance(value, str | bytes)))
# Unlike str, InstanceOf[str] takes the name of a file that is not UTF-8.
PATH = Check("a path", InstanceOf[str] | InstanceOf[os.PathLike])
DEVICE = Check("a device such as 1, gpu:1 or cpu:0", InstanceOf[str] | InstanceOf[numbers.Integral])
SIZE = Check("a size such as 12GiB or 500MB", int, BeforeValidator(_bytes_in))
TOKENS = Check(
    f"{whole(2).wanted}, or thousands as in 128k, which is 131072", whole(2).kind, BeforeValidator(_without_thousands)
)


def option(default: Any, check: Check, text: str) -> Any:
    """A field of an `Options` class. `text` is its flag's help."""
    return dataclasses.field(default=default, metadata={"check": check, "help": text})


@dataclasses.dataclass(frozen=True)
class Options:
    """Only `of` checks each value, so `dataclasses.replace`, which the planner calls often, stays cheap."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Check the values given. None stands for the default."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        values = {}
        for name, value in given.items():
            if name not in fields:
                raise StrataError(f"unknown option {name!r}; the options are {', '.join(fields)}")
            check: Check = fields[name].metadata["check"]
            try:
                values[name] = fields[name].default if value is None else check.validate(value)
            except ValidationError:
                raise StrataError(f"{name} ({flag_name(name)}) must be {check.wanted}, not {value!r:.80}") from None
        return cls(**values)
