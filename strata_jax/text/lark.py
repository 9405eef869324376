"""Writes the grammar of a reply, with its JSON value and its function calls, in llguidance's Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from strata_jax.errors import StrataError
from strata_jax.text import schemas

# Whitespace is a space or one indented line break, or a model could write it for ever.
_JSON_SPACE = r"\x20|\x0D?\x0A[\x20\x09]{0,40}"
_JSON_OPTIONS = {"whitespace_pattern": _JSON_SPACE}
_TRACKED_PARAMETERS = 64  # the bits of a rule's parameter in llguidance
_MAX_GRAMMAR_CHARACTERS = 50_000
_MAX_GRAMMAR_RULES = 500  # llguidance follows rules by recursion, on a stack that it does not guard
_MAX_COPIED_PROPERTIES = 5_000
_RULE = re.compile(r"^[ \t?!]*\w[\w.\-]*[ \t]*[:\[]", re.MULTILINE)
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}

# Without forcing, llguidance allows every way to spell the text and never has to encode any.
_HEADER = '%llguidance {"no_forcing": true}'
_CALL_RULES = r"""
PROSE: /(?s:.*)/ & ~/(?s:.*)(<\/?tool_call>|<function=)(?s:.*)/
THOUGHT: /(?s:.*)/ & ~/(?s:.*)(<\/?tool_call>|<\/think>)(?s:.*)/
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

    functions: Sequence[Mapping[str, Any]]  # with none, the reply is held to text without a call
    tagged: bool  # the format: <function=...> tags, or else JSON
    required: bool
    parallel: bool


def reply_grammar(
    json_schema: Mapping[str, Any] | None, gbnf: str | None, calls: Calls | None, *, after_reasoning: bool
) -> str:
    """With `calls` it covers the reasoning too, as a call may end that. Without, it starts after </think>."""
    if json_schema is not None and gbnf is not None:
        raise StrataError("a reply can be held to a JSON schema or to a GBNF grammar, but not to both")
    if not isinstance(json_schema, Mapping) and (json_schema is not None or (calls is None and gbnf is None)):
        raise StrataError("the JSON schema must be a JSON object")
    strict = [function for function in calls.functions if function.get("strict")] if calls else []
    schemas.check_limits([json_schema, *(function.get("parameters") for function in strict)])
    if calls:
        _check_copies([function.get("parameters") for function in strict])
    padding = r"/\n{1,2}/?" if after_reasoning else ""
    value = _from_gbnf(gbnf) if gbnf is not None else _json(json_schema) if json_schema is not None else None
    rules = [_HEADER, f"value: {value}"] if value else [_HEADER]
    if calls is None:
        return "\n".join([*rules, f"start: {padding} value"])
    if not calls.functions:
        answer = f"{padding} value" if value else "PROSE?"
        return "\n".join([*rules, _CALL_RULES, f"start: {'THOUGHT_THEN_END' if after_reasoning else ''} {answer}"])

    more = r'("\n<tool_call>" call)*' if calls.parallel else ""
    if calls.required:
        answer = f'{padding} "<tool_call>" calls'
    elif value:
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
    """Each parameter with a reference is compiled with a copy of its function's whole schema."""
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


def _nested(lark: str) -> str:
    """A client's own grammar, whose names cannot meet ours."""
    if len(lark) > _MAX_GRAMMAR_CHARACTERS or len(_RULE.findall(lark)) > _MAX_GRAMMAR_RULES:
        raise _too_large()
    return f"%lark {{\n{lark}\n}}"


def _too_large() -> StrataError:
    limits = f"{_MAX_GRAMMAR_CHARACTERS:,} characters or {_MAX_GRAMMAR_RULES} rules"
    return StrataError(f"the grammar is too large to enforce: it has more than {limits}")


def _from_gbnf(gbnf: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark  # of the server extra

    if len(gbnf) > _MAX_GRAMMAR_CHARACTERS or gbnf.count("::=") > _MAX_GRAMMAR_RULES:
        raise _too_large()
    try:
        lark = gbnf_to_lark(gbnf)
    except Exception as error:  # the library raises the base class
        raise StrataError(f"the grammar is not valid GBNF: {' '.join(str(error).split()):.300}") from error
    return _nested(lark.removeprefix("%llguidance {}"))


def _parameters(function: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise StrataError(f"the parameters of {function['name']:.60} must be the JSON schema of an object")
    return parameters


def _unenforceable_keyword(root: Mapping[str, Any]) -> str | None:
    """One that ties parameters together, so that they cannot be checked one by one."""
    return min(schemas.dereferenced(root, root).keys() - _OBJECT_KEYWORDS - schemas.ANNOTATIONS, default=None)


def _declared(root: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter's schema, the required ones first."""
    properties = schemas.properties_of(root)
    return {key: properties.get(key, {}) for key in [*schemas.required_of(root), *properties]}


def _in_any_order(rule: str, members: Sequence[str], required: int, *, separator: str, end: str) -> list[str]:
    """Rules for `members`, each at most once, of which the first `required` must come; and then for `end`.

    The rule's parameter has a bit for each member that has come. Past those bits, the required members come last and
    in order, and an optional one may repeat.
    """
    tracked = min(required, _TRACKED_PARAMETERS)
    first, later = [] if required else [end], []
    for number, member in enumerate(members):
        if number < _TRACKED_PARAMETERS:
            first.append(f"{member} {rule}_after::{1 << number:#x}")
            later.append(f"{separator} {member} {rule}_after::set_bit({number}) %if bit_clear({number})")
        elif number >= required:
            first.append(f"{member} {rule}_after::0x0")
            later.append(f"{separator} {member} {rule}_after::_")
    ending = " ".join([*(f"{separator} {member}" for member in members[tracked:required]), end])
    later.append(f"{ending} %if is_ones([0:{tracked}])" if tracked else ending)
    rules = [f"{rule}: {' | '.join(first)}"]
    return [*rules, f"{rule}_after::_ : " + "\n  | ".join(later)] if members else rules


def _json_call(rule: str, function: Mapping[str, Any]) -> list[str]:
    head = _literal(f'\n{{"name": {_literal(function["name"])}, "arguments": ')
    rules = [rf'{rule}: {head} {rule}_arguments "}}\n</tool_call>"']
    root = _parameters(function) if function.get("strict") else {}
    declared = _declared(root)
    takes_others = schemas.dereferenced(root, root).get("additionalProperties", False) is not False
    if not declared or takes_others or _unenforceable_keyword(root):  # llguidance takes these, in the schema's order
        return [*rules, f"{rule}_arguments: {_json({**root, 'type': 'object'})}"]
    members, space = [], f"/{_JSON_SPACE}/?"
    for number, (key, schema) in enumerate(declared.items()):
        members.append(member := f"{rule}_member_{number}")
        rules.append(f"{member}: {_literal(_literal(key) + ':')} {space} {member}_json")
        rules.append(f"{member}_json: {_json(_standalone(schema, root))}")
    rules.append(f'{rule}_arguments: "{{" {space} {rule}_members')
    required = len(set(schemas.required_of(root)))
    return rules + _in_any_order(f"{rule}_members", members, required, separator=f'"," {space}', end=f'{space} "}}"')


def _tagged_call(rule: str, function: Mapping[str, Any]) -> list[str]:
    head, tail = _literal(f"\n<function={function['name']}>\n"), _literal("</function>\n</tool_call>")
    if not function.get("strict"):
        return [f"{rule}: {head} free_parameter* {tail}"]
    root = _parameters(function)
    if keyword := _unenforceable_keyword(root):
        raise StrataError(f"{keyword:.60} at the top of the JSON schema of {function['name']:.60} cannot be enforced")
    rules, members = [f"{rule}: {head} {rule}_members"], []
    for number, (key, schema) in enumerate(_declared(root).items()):
        value = f"{rule}_value_{number}"
        rules += _tagged_value(value, schema, root)
        members.append(f"{_literal(f'<parameter={key}>\n')} {value}")
    required = len(set(schemas.required_of(root)))
    return rules + _in_any_order(f"{rule}_members", members, required, separator="", end=tail)


def _tagged_value(rule: str, schema: Any, root: Mapping[str, Any]) -> list[str]:
    bare = schemas.bare_string(schema, root)
    if bare is None:
        return [f"{rule}: {rule}_json END_VALUE", f"{rule}_json: {_json(_standalone(schema, root))}"]
    if bare.lark is not None:  # its own last line break may be the one before the closing tag
        return [rf"{rule}: {rule}_text /\n?<\/parameter>\n/", f"{rule}_text: {_nested(bare.lark)}"]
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
