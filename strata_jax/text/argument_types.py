"""Gives the arguments of a call in the tag format their types.

That format writes a string bare and any other value as JSON, so only the function's schema tells 7 from "7".
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jsonschema
import referencing
import regex

from strata_jax.text import schemas
from strata_jax.text.tool_calls import strict_json

LEFT_OUT = object()  # the reading of an empty value that the model did not want to give

_UNDECIDED = object()  # a value that fits any schema, as its reading is yet to be chosen
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # how the templates print these in old calls
_MOST_SECONDS = 0.25  # of processor time to validate one call's readings; a schema can ask for any amount
# An undecided value could make these fail wrongly.
_FOR_COMPLETE_ARGUMENTS = {"not", "if", "const", "enum", "maxProperties", "dependentRequired", "dependentSchemas"}

type _Keyword = Callable[[Any, Any, Any, Any], Any]  # as jsonschema calls them: validator, rule, instance, schema


class ArgumentTypes:
    """Of one function."""

    def __init__(self, function: Mapping[str, Any]) -> None:
        self._root, self._strict = function.get("parameters"), bool(function.get("strict"))
        self._properties = schemas.properties_of(self._root)
        self.required = set(schemas.required_of(self._root))

    @functools.cached_property
    def keys(self) -> set[str]:
        """Those that any part of the schema declares."""
        return set(self._declarations)

    def is_string(self, key: str) -> bool:
        """Whether any text that is not blank stands for itself."""
        return not self._is_written_as_json(key) and self._own_types(key) == {"string"}

    def readings(self, key: str, text: str) -> list[Any]:
        """What the text may stand for, the likeliest first."""
        if not text.strip():
            return self._readings_of_blank(key, text)
        try:
            value = strict_json(_PYTHON_WORDS.get(text.strip(), text))
        except ValueError:
            return [text]
        if self._is_written_as_json(key):
            return [value]
        own_types = self._own_types(key)
        types = own_types or self._types_anywhere(key)
        if "string" not in types:
            return [value] if own_types else [value, text]
        if not isinstance(value, str) and schemas.types_of_value(value) & types:
            return [value, text]
        return [text] if own_types else [text, value]

    def typed(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """The likeliest readings that fit the whole schema together; if there are none, just the likeliest."""
        readings = {key: self.readings(key, text) for key, text in texts.items()}
        chosen = {key: each[0] for key, each in readings.items()}
        if isinstance(self._root, Mapping) and any(len(each) > 1 for each in readings.values()):
            chosen = _Search(self._root).first_valid(readings) or chosen
        return _given(chosen)

    def _readings_of_blank(self, key: str, text: str) -> list[Any]:
        types = self._own_types(key) or self._types_anywhere(key)
        absent = [None] * ("null" in types) if key in self.required else [LEFT_OUT]
        return [text, *absent] if "string" in types or not types else [*absent, text]

    def _is_written_as_json(self, key: str) -> bool:
        """As the grammar of an enforced call writes a string that it could not check bare."""
        return self._strict and not schemas.bare_string(self._properties.get(key), self._root)

    def _own_types(self, key: str) -> set[str]:
        return schemas.types_of(self._properties.get(key), self._root)

    @functools.cached_property
    def _declarations(self) -> dict[str, list[Any]]:
        declarations: dict[str, list[Any]] = {}
        for part in schemas.parts_of(self._root, self._root):
            declared = part.get("properties")
            for key, schema in declared.items() if isinstance(declared, Mapping) else ():
                declarations.setdefault(key, []).append(schema)
        return declarations

    def _types_anywhere(self, key: str) -> set[str]:
        return schemas.types_of({"anyOf": self._declarations.get(key)}, self._root)


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not LEFT_OUT}


def _without_dialects(schema: Any) -> Any:
    """A `$schema` would make jsonschema change to a validator of its own, which has no time limit."""
    if isinstance(schema, Mapping):
        return {key: _without_dialects(each) for key, each in schema.items() if key != "$schema"}
    return list(map(_without_dialects, schema)) if isinstance(schema, list) else schema


class _Search:
    """Chooses one reading after another, and goes back where the schema rules out those chosen so far."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._deadline = root, time.thread_time() + _MOST_SECONDS
        self._partial: Mapping[str, Any] | None = None  # the arguments being validated, if some are undecided

    def first_valid(self, readings: Mapping[str, list[Any]]) -> dict[str, Any] | None:
        start = {key: each[0] if len(each) == 1 else _UNDECIDED for key, each in readings.items()}
        likeliest = {key: each[0] for key, each in readings.items()}
        try:
            return likeliest if self._is_valid(likeliest) else next(self._completions(start, readings), None)
        except Exception:  # the time is up, or the schema is faulty, at which jsonschema can raise anything
            return None

    def _completions(self, chosen: dict[str, Any], readings: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
        key = next((key for key, value in chosen.items() if value is _UNDECIDED), None)
        if key is None:
            yield chosen
            return
        for reading in readings[key]:
            if self._is_valid(chosen | {key: reading}):
                yield from self._completions(chosen | {key: reading}, readings)

    def _is_valid(self, chosen: Mapping[str, Any]) -> bool:
        arguments = _given(chosen)
        self._partial = arguments if any(value is _UNDECIDED for value in arguments.values()) else None
        return self._validator.is_valid(arguments)

    @functools.cached_property
    def _validator(self) -> Any:
        standard = jsonschema.Draft202012Validator
        keywords = standard.VALIDATORS | {
            "oneOf": standard.VALIDATORS["anyOf"],  # tools' branches often overlap, which must not rule a reading out
            # For these the library uses `re`, which cannot be stopped.
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": lambda *_: (),
        }
        ours = jsonschema.validators.extend(standard, {name: self._guarded(name, keywords) for name in keywords})
        return ours(_without_dialects(self._root), registry=referencing.Registry())  # which fetches no reference

    def _guarded(self, name: str, keywords: Mapping[str, _Keyword]) -> _Keyword:
        def check(validator: Any, rule: Any, instance: Any, schema: Any) -> Any:
            self._seconds_left()
            if instance is _UNDECIDED:
                return ()
            if name in _FOR_COMPLETE_ARGUMENTS and self._partial is not None and instance is self._partial:
                return ()
            return keywords[name](validator, rule, instance, schema)

        return check

    def _seconds_left(self) -> float:
        left = self._deadline - time.thread_time()
        if left <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        return regex.search(pattern, text, timeout=self._seconds_left()) is not None

    def _pattern(self, validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Any]:
        if isinstance(instance, str) and not self._matches(pattern, instance):
            yield jsonschema.ValidationError("pattern")

    def _pattern_properties(self, validator: Any, patterns: Any, instance: Any, schema: Any) -> Iterator[Any]:
        for key in instance if isinstance(instance, dict) else ():
            for pattern, rule in patterns.items():
                if self._matches(pattern, key):
                    yield from self._errors_of(validator, instance[key], rule)

    def _additional_properties(self, validator: Any, rule: Any, instance: Any, schema: Any) -> Iterator[Any]:
        for key in instance if isinstance(instance, dict) else ():
            by_pattern = any(self._matches(pattern, key) for pattern in schema.get("patternProperties", ()))
            if not (by_pattern or key in schema.get("properties", ())):
                yield from self._errors_of(validator, instance[key], rule)

    @staticmethod
    def _errors_of(validator: Any, value: Any, rule: Any) -> Iterator[Any]:
        return iter(()) if value is _UNDECIDED else validator.descend(value, rule)  # it may yet be left out
