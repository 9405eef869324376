"""What the parser and the grammar need to know of a JSON schema, and the limits on one that is enforced."""

import json
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from strata_jax.errors import StrataError

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 20_000
MAX_PROPERTIES = 1_000  # compiling takes time quadratic in this
MAX_PATTERNS = 100  # and in this
MAX_INTERSECTIONS = 16  # and exponential in this, where patterns meet
MAX_DEPTH = 100
MAX_REFERENCE_DEPTH = 1_000  # llguidance follows references by recursion, on a stack that it does not guard

_JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
LARK = "x-lark"  # our own keyword: a string's grammar, in llguidance's Lark


class BareString(NamedTuple):
    """A string that a call in the tag format can hold without quotes, and still be checked."""

    choices: list[str] | None
    min_length: int
    max_length: int | None
    nullable: bool
    lark: str | None = None


def at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _target(reference: str, root: Any) -> Any:
    """What a JSON pointer into `root` leads to, or None."""
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        members = {str(index): each for index, each in enumerate(root)} if isinstance(root, list) else root
        root = at(members, step.replace("~1", "/").replace("~0", "~"))
    return root


def dereferenced(schema: Any, root: Any) -> Any:
    """The target of a schema that is only a reference; any other schema as it is."""
    reference = at(schema, "$ref")
    if isinstance(reference, str) and not schema.keys() - ANNOTATIONS - {"$ref", "$defs", "definitions"}:
        return _target(reference, root) or schema
    return schema


def properties_of(parameters: Any) -> Mapping[str, Any]:
    properties = at(dereferenced(parameters, parameters), "properties")
    return properties if isinstance(properties, Mapping) else {}


def required_of(parameters: Any) -> list[str]:
    return [key for key in listed(at(dereferenced(parameters, parameters), "required")) if isinstance(key, str)]


def parts_of(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """`schema`, and each schema that it applies, or may apply, to the same value."""
    followed: set[str] = set()
    pending = [schema]
    while pending:
        if not isinstance(schema := pending.pop(), Mapping):
            continue
        yield schema
        pending += [part for key in ("anyOf", "oneOf", "allOf", "then", "else") for part in listed(schema.get(key))]
        if isinstance(dependent := schema.get("dependentSchemas"), Mapping):
            pending += dependent.values()
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(_target(reference, root))


def types_of_value(value: Any) -> set[str]:
    return _JSON_TYPES.get(int if isinstance(value, float) and value.is_integer() else type(value), set())


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that `schema` names; none if it allows anything."""
    types: set[str] = set()
    for part in parts_of(schema, root):
        types.update(name for name in listed(part.get("type")) if isinstance(name, str))
        for value in listed(part.get("enum")) + ([part["const"]] if "const" in part else []):
            types |= types_of_value(value)
        if part.get("nullable") is True:  # OpenAPI's spelling
            types.add("null")
    return types


def bare_string(schema: Any, root: Any) -> BareString | None:
    """None for other types, and for a string with a pattern or a format. An enforced call writes those as JSON."""
    schema = dereferenced(schema, root)
    options, nullable = listed(at(schema, "anyOf")), False
    if len(options) == 2 and {"type": "null"} in options and not schema.keys() - ANNOTATIONS - {"anyOf"}:
        schema, nullable = dereferenced(options[1 - options.index({"type": "null"})], root), True
    if not isinstance(schema, Mapping) or types_of(schema, root) - {"null"} != {"string"}:
        return None
    keywords = schema.keys() - ANNOTATIONS - {"type"}
    if keywords in ({"enum"}, {"const"}):
        values = listed(schema.get("enum", schema.get("const")))
        return BareString([value for value in values if value is not None], 0, None, nullable or None in values)
    if keywords == {LARK} and isinstance(schema[LARK], str):
        return BareString(None, 0, None, nullable, schema[LARK])
    if keywords <= {"minLength", "maxLength"} and all(type(schema[key]) is int for key in keywords):
        nullable = nullable or "null" in listed(schema["type"])
        return BareString(None, schema.get("minLength", 0), schema.get("maxLength"), nullable)
    return None


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise StrataError(f"the JSON schema is too large to enforce: it has more than {limit:,} {what}")


def _own_properties(schema: Mapping[str, Any]) -> int:
    declared = schema.get("properties")
    required = [key for key in listed(schema.get("required")) if isinstance(key, str)]
    return len({*required, *(declared if isinstance(declared, Mapping) else ())})


def _intersections(schema: Mapping[str, Any]) -> int:
    parts = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
    parts += sum(isinstance(schema.get(key), str | list) for key in ("$ref", "anyOf", "oneOf"))
    parts += any(isinstance(schema.get(key), str) for key in ("pattern", "format"))
    return max(0, parts - 1)


class _Place(NamedTuple):
    value: Any
    depth: int
    scope: int  # identifies the nearest $id, against which a reference is resolved
    is_literal: bool  # inside const or enum, where each key is as a required property


def check_limits(schemas: list[Any]) -> int:
    """Of all the schemas that one reply is held to. Returns their count of properties."""
    values = properties = patterns = intersections = 0
    for schema in schemas:
        # A chain follows each reference once, so the sum of their depths bounds it, wherever they lead.
        reference_depths: dict[tuple[int, str], int] = {}
        pending = [_Place(schema, depth=1, scope=0, is_literal=False)]
        while pending:
            value, depth, scope, is_literal = pending.pop()
            check_count(depth, MAX_DEPTH, "levels of nesting")
            children = list(enumerate(value)) if isinstance(value, list | tuple) else []
            if isinstance(value, Mapping):
                children = list(value.items())
                scope = id(value) if isinstance(value.get("$id", value.get("id")), str) else scope
                if isinstance(reference := value.get("$ref"), str):
                    reference_depths[scope, reference] = max(depth, reference_depths.get((scope, reference), 0))
                properties += len(value) if is_literal else _own_properties(value)
                intersections += _intersections(value)
                keyed = value.get("patternProperties")
                patterns += isinstance(value.get("pattern"), str) + (len(keyed) if isinstance(keyed, Mapping) else 0)
            values += len(children)
            check_count(values, MAX_VALUES, "values")
            pending += [
                _Place(child, depth + 1, scope, is_literal or key in ("const", "enum")) for key, child in children
            ]
        check_count(
            sum(reference_depths.values()), MAX_REFERENCE_DEPTH, "levels of nesting, summed over its references"
        )
    check_count(properties, MAX_PROPERTIES, "properties")
    check_count(patterns, MAX_PATTERNS, "patterns")
    check_count(intersections, MAX_INTERSECTIONS, "intersections of schemas, as by allOf")
    try:
        check_count(len(json.dumps(schemas, allow_nan=False)), MAX_CHARACTERS, "characters")
    except (TypeError, ValueError) as error:
        raise StrataError(f"the JSON schema must be a JSON object: {error}") from error
    return properties
