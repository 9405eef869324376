"""Checked access to settings that come from a file: GGUF metadata or JSON."""

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata_jax.errors import StrataError

MAX_SIZE = 1 << 22  # no dimension of a real model comes near this
MAX_LAYERS = 1 << 12


@dataclass(frozen=True)
class Fields:
    """Each getter refuses a wrong value by key, and a missing one unless there is a default."""

    values: Mapping[str, Any]
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(self.prefix + key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[self.prefix + key] if key in self else default

    def under(self, prefix: str) -> "Fields":
        """The keys that start with `prefix`."""
        return Fields(self.values, self.prefix + prefix)

    def child(self, key: str) -> "Fields":
        """A nested JSON object; empty if there is none."""
        return Fields(self._checked(key, {}, "an object", lambda value: isinstance(value, dict)))

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_SIZE) -> int:
        wanted = f"a whole number from {low} to {high}"
        return self._checked(key, default, wanted, lambda value: type(value) is int and low <= value <= high)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, "a positive number", _is_positive))

    def switch(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, default, "true or false", lambda value: value in (True, False)))

    def numbers(self, **keys: str) -> dict[str, float]:
        """Those of the optional `keys` that hold a number, under new names."""
        found = {name: self.get(key) for name, key in keys.items()}
        return {name: value for name, value in found.items() if value == 0 or _is_positive(value)}

    def text(self, key: str, default: str | None = None) -> str:
        return self._checked(key, default, "text", lambda value: isinstance(value, str))

    def items(self, key: str, *kinds: type, default: list[Any] | None = None) -> list[Any]:
        wanted = f"a list of {kinds[0].__name__}"
        return self._checked(key, default, wanted, lambda v: isinstance(v, list) and set(map(type, v)) <= set(kinds))

    def only(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the model's answers if it were ignored."""
        if key in self and self.get(key) not in supported:
            raise StrataError(f"{self.prefix}{key} = {reprlib.repr(self.get(key))} is not supported")

    def _checked(self, key: str, default: Any, wanted: str, valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is None:
                raise StrataError(f"the setting {self.prefix}{key} is missing")
            return default
        if not valid(self.get(key)):
            raise StrataError(f"{self.prefix}{key} is {reprlib.repr(self.get(key))}; it should be {wanted}")
        return self.get(key)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < 1e38


def parse_json(data: str | bytes, name: str) -> Fields:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{name} is not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise StrataError(f"{name} is not a JSON object")
    return Fields(parsed)


def read_json(path: Path) -> Fields:
    """The object in an optional file."""
    return parse_json(path.read_bytes(), path.name) if path.exists() else Fields({})
