"""Writes the grammar of a reply, with its JSON value and its function calls, in llguidance's Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from strata_jax.errors import StrataError
from strata_jax.text import schemas

# Whitespace is a space or one indented line break, or a model could write it for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0D?\x0A[\x20\x09]{0,40}"}
_MAX_COPIED_PROPERTIES = 5_000
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}

# Without forcing, llguidance allows every way to spell the text and never has to encode any.
_HEADER = '%llguidance {"no_forcing": true}'
_CALL_RULES = r"""
PROSE: /(?s:.*)/ & ~/(?s:.*)<\/?tool_call>(?s:.*)/
THOUGHT: PROSE & ~/(?s:.*)<\/think>(?s:.*)/
BARE: /(?s:.*)/ & ~/(?s:.*)(<\/parameter>|<parameter=|<\/tool_call>)(?s:.*)/
PROSE_THEN_CALL: PROSE "<tool_call>"
THOUGHT_THEN_CALL: THOUGHT "<tool_call>"
THOUGHT_THEN_END: THOUGHT "</think>"
END_VALUE: "\n</parameter>\n"
FREE_VALUE: BARE END_VALUE
free_parameter: /<parameter=[^<>\n]+>\n/ FREE_VALUE
"""


class Calls(NamedTuple):
    """The calls that a reply may make. The arguments of a function that is `strict` fit its schema."""

    functions: Sequence[Mapping[str, Any]]
    tagged: bool  # the format: <function=...> tags, or else JSON
    required: bool
    parallel: bool


def reply_grammar(json_schema: Mapping[str, Any] | None, calls: Calls | None, *, after_reasoning: bool) -> str:
    """With `calls` it covers the reasoning too, as a call may end that. Without, it starts after </think>."""
    if not isinstance(json_schema, Mapping) and (json_schema is not None or calls is None):
        raise StrataError("the JSON schema must be a JSON object")
    strict = [function for function in calls.functions if function.get("strict")] if calls else []
    schemas.check_limits([json_schema, *(function.get("parameters") for function in strict)])
    if calls and calls.tagged:
        _check_copies([function.get("parameters") for function in strict])
    padding = r"/\n{1,2}/?" if after_reasoning else ""
    rules = [_HEADER] if json_schema is None else [_HEADER, f"value: {_json(json_schema)}"]
    if calls is None:
        return "\n".join([*rules, f"start: {padding} value"])

    more = r'("\n<tool_call>" call)*' if calls.parallel else ""
    if calls.required:
        answer = f'{padding} "<tool_call>" calls'
    elif json_schema is not None:
        answer = f'{padding} (value | "<tool_call>" calls)'
    else:
        answer = "PROSE? | PROSE_THEN_CALL calls"
    rules += [
        _CALL_RULES,
        "start: THOUGHT_THEN_END answer | THOUGHT_THEN_CALL calls" if after_reasoning else "start: answer",
        f"answer: {answer}",
        f"calls: call {more}",
        "call: " + " | ".join(f"function_{number}" for number in range(len(calls.functions))),
    ]
    for number, function in enumerate(calls.functions):
        rules += (_tagged_call if calls.tagged else _json_call)(f"function_{number}", function)
    return "\n".join(rules)


def _has_reference(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)


def _check_copies(roots: list[Any]) -> None:
    """In the tag format, each parameter with a reference is compiled with a copy of its function's whole schema."""
    characters = properties = 0
    for root in roots:
        copies = sum(map(_has_reference, schemas.properties_of(root).values()))
        characters += copies * len(json.dumps(root))
        properties += copies * schemas.check_limits([root])
    counted = "counted once for each parameter with a reference"
    schemas.check_count(characters, schemas.MAX_CHARACTERS, f"characters, {counted}")
    schemas.check_count(properties, _MAX_COPIED_PROPERTIES, f"properties, {counted}")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


def _parameters(function: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise StrataError(f"the parameters of {function['name']:.60} must be the JSON schema of an object")
    return parameters


def _json_call(rule: str, function: Mapping[str, Any]) -> list[str]:
    head = f'\n{{"name": {_literal(function["name"])}, "arguments": '
    parameters = _parameters(function) if function.get("strict") else {}
    return [
        rf'{rule}: {_literal(head)} {rule}_arguments "}}\n</tool_call>"',
        f"{rule}_arguments: {_json({**parameters, 'type': 'object'})}",
    ]


def _tagged_call(rule: str, function: Mapping[str, Any]) -> list[str]:
    """Parameters come in the schema's order."""
    head, tail = _literal(f"\n<function={function['name']}>\n"), _literal("</function>\n</tool_call>")
    if not function.get("strict"):
        return [f"{rule}: {head} free_parameter* {tail}"]
    root = _parameters(function)
    if others := schemas.dereferenced(root, root).keys() - _OBJECT_KEYWORDS - schemas.ANNOTATIONS:
        raise StrataError(
            f"{min(others):.60} at the top of the JSON schema of {function['name']:.60} cannot be enforced"
        )
    properties, required = schemas.properties_of(root), schemas.required_of(root)
    rules, sequence = [], []
    for number, key in enumerate(dict.fromkeys([*properties, *required])):
        value = f"{rule}_value_{number}"
        rules += _tagged_value(value, properties.get(key, {}), root)
        sequence.append(f"({_literal(f'<parameter={key}>\n')} {value}){'' if key in required else '?'}")
    return [f"{rule}: {head} {' '.join(sequence)} {tail}", *rules]


def _tagged_value(rule: str, schema: Any, root: Mapping[str, Any]) -> list[str]:
    bare = schemas.bare_string(schema, root)
    if bare is None:
        return [f"{rule}: {rule}_json END_VALUE", f"{rule}_json: {_json(_standalone(schema, root))}"]
    if bare.choices is not None:
        forms = list(map(_literal, bare.choices))
    elif bare.min_length or bare.max_length is not None:
        forms = [f"BARE & /(?s:.{{{bare.min_length},{'' if bare.max_length is None else bare.max_length}}})/"]
    else:
        forms = ["BARE"]
    if bare.nullable:
        forms.append('"null"')
    return [f"{rule}: {rule.upper()}", f"{rule.upper()}: ({' | '.join(forms)}) END_VALUE"]


def _standalone(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A part of `root` as a schema by itself. Its references lead into a copy of `root`."""

    def redirected(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(redirected, value))
        if not isinstance(value, Mapping):
            return value
        copy = {key: redirected(child) for key, child in value.items()}
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            copy["$ref"] = "#/$defs/root" + reference[1:]
        return copy

    if not _has_reference(schema):
        return schema if isinstance(schema, Mapping) else {"allOf": [schema]}
    return {"allOf": [redirected(schema)], "$defs": {"root": redirected(root)}}
