"""Reads what Qwen models write between <tool_call> and </tool_call>."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
# A value may itself hold "</parameter>", so it ends only where another parameter or the call's end follows.
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # how the templates print these in old calls
_JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def parse_call(body: str, schemas: Mapping[str, Any]) -> ToolCall | None:
    """The call in the tag or the JSON format, or None if it is malformed. `schemas` has each function's parameters."""
    function = _FUNCTION.fullmatch(body.strip())
    if function is None:
        return _json_call(body)
    name, rest = function[1].strip(), function[2].strip()
    schema = schemas.get(name)
    arguments, position = {}, 0
    while position < len(rest):
        parameter = _PARAMETER.match(rest, position)
        if parameter is None or (key := parameter[1].strip()) in arguments:
            return None
        arguments[key] = _restore(parameter[2], _types(_at(schema, "properties", key), schema, set()))
        position = parameter.end()
    return ToolCall(name, arguments)


def _json_call(body: str) -> ToolCall | None:
    try:
        call = _strict_json(body)
        if not isinstance(call, dict) or call.keys() - {"name", "arguments"}:
            return None
        name, arguments = call.get("name"), call.get("arguments", {})
        arguments = _strict_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return None
    return ToolCall(name, arguments) if isinstance(name, str) and name and isinstance(arguments, dict) else None


def _restore(text: str, types: set[str]) -> Any:
    """Strings are written bare and other values as JSON, so only the schema tells 7 from "7"."""
    try:
        value = _strict_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    fits = "string" not in types or (not isinstance(value, str) and _JSON_TYPES[type(value)] & types)
    return value if fits else text


def _types(schema: Any, root: Any, followed: set[str]) -> set[str]:
    """The JSON types that `schema` names; none if it allows anything."""
    if not isinstance(schema, Mapping):
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    for value in _listed(schema.get("enum")) + _listed(schema.get("const")):
        types |= _JSON_TYPES.get(type(value), set())
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        options.append(_at(root, *reference.split("/")[1:]))
    return types.union(*(_types(option, root, followed) for option in options))


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _strict_json(text: str) -> Any:
    """Also refuses what Python reads but a client could not be sent: NaN, infinities and lone surrogates."""
    try:
        value = json.loads(text, strict=False)  # models do write raw newlines in strings
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    return value
