"""A value that the tag format can write unambiguously comes back equal, whatever the schema and the order."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from strata_jax.text import ToolCall
from tests.text.test_slipped_tags import calls_and_content
from tests.text.vocabularies import seeded

LOOKALIKES = ["3.10", "7", "true", "null", "True", "[1]", "{}", '"a"', "1e3", " 7", "a b", "x\ny", "é<b>"]
STRINGS = st.sampled_from(LOOKALIKES)


def call_text(arguments):
    written = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in written.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def parsed(arguments, schema, size=3):
    [call], content = calls_and_content(call_text(arguments), [{"name": "f", "parameters": schema}], size)
    assert not content
    return call


def with_values(schema, values):
    return st.tuples(st.just(schema), values)


# Each gives a schema and a value that fits it.
PLAIN = st.one_of(
    with_values({"type": "string"}, STRINGS),
    with_values({"type": "string", "pattern": r"^\d+\.\d+$"}, st.just("3.10")),
    with_values({"type": "string", "maxLength": 2}, st.sampled_from(["7", "{}"])),
    with_values({"type": "integer"}, st.integers(-9, 99)),
    with_values({"type": "integer", "minimum": 10}, st.integers(10, 99)),
    with_values({"type": "number"}, st.sampled_from([3.1, 7, 1000.0])),
    with_values({"type": "boolean"}, st.booleans()),
    with_values({"type": "null"}, st.none()),
    with_values({"type": "array", "items": {"type": "string"}}, st.lists(STRINGS, max_size=2)),
    with_values({"type": "object", "required": ["a"]}, st.fixed_dictionaries({"a": STRINGS})),
    STRINGS.map(lambda text: ({"const": text}, text)),
    st.lists(STRINGS | st.integers(0, 9), min_size=1, max_size=3).map(lambda values: ({"enum": values}, values[0])),
)


@st.composite
def unions(draw, parts):
    (schema, value), (other, _) = draw(parts), draw(parts)
    return {draw(st.sampled_from(["anyOf", "oneOf"])): draw(st.permutations([schema, other]))}, value


VALUES = st.recursive(PLAIN, lambda parts: unions(parts) | parts.map(lambda each: ({"allOf": [each[0]]}, each[1])))


@st.composite
def objects(draw, keys):
    members = {key: draw(VALUES) for key in draw(st.lists(st.sampled_from(keys), min_size=1, unique=True))}
    schemas = {key: schema for key, (schema, _) in members.items()}
    schema = draw(
        st.sampled_from(
            [
                {"properties": schemas},
                {"properties": schemas, "required": list(schemas)},
                {"patternProperties": {f"^{key}$": each for key, each in schemas.items()}},
                {"if": {"type": "object"}, "then": {"properties": schemas}},
            ]
        )
    )
    return schema, {key: value for key, (_, value) in members.items()}


@st.composite
def functions(draw):
    """The schema of a function's parameters, and arguments for it in some order."""
    schema, arguments = draw(objects("abc") | unions(objects("abc")))
    if draw(st.booleans()):
        more, more_arguments = draw(objects("de"))
        schema, arguments = {"allOf": [schema, more]}, arguments | more_arguments
    if draw(st.booleans()):
        schema = {"$defs": {"a/b": {"allOf": [schema]}}, "$ref": "#/$defs/a~1b/allOf/0"}
    return schema, dict(draw(st.permutations(list(arguments.items()))))


def meanings(value):
    """All the values that are written as this one is."""
    if not isinstance(value, str):
        return [value, json.dumps(value)]
    try:
        return [value, json.loads(value.replace("True", "true"))]
    except ValueError:
        return [value]


@settings(seeded, max_examples=100)
@given(function=functions(), size=st.sampled_from([3, 999]))
def test_an_unambiguous_call_comes_back_equal(function, size):
    schema, arguments = function
    candidates = (
        dict(zip(arguments, each, strict=True)) for each in itertools.product(*map(meanings, arguments.values()))
    )
    any_branch = json.loads(json.dumps(schema).replace("oneOf", "anyOf"))  # a value that fits two is still a meaning
    fitting = list(filter(jsonschema.Draft202012Validator(any_branch).is_valid, candidates))
    assume(repr(fitting) == repr([arguments]))
    assert repr(parsed(arguments, schema, size)) == repr(ToolCall("f", arguments))


def properties(**types):
    return {"properties": {key: {"type": kind} for key, kind in types.items()}}


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf", "allOf"])
def test_a_declared_type_wins_over_a_branch_that_says_nothing(keyword):
    schema = {keyword: [properties(version="string") | {"required": ["version"]}, properties(latest="boolean")]}
    assert parsed({"version": "3.10"}, schema).arguments == {"version": "3.10"}


def test_a_later_parameter_can_decide_the_types_of_many():
    keys = "abcdefghijkl"
    branches = [properties(**dict.fromkeys(keys, kind)) for kind in ("integer", "string")]
    for branch, kind in zip(branches, ("numbers", "texts"), strict=True):
        branch["properties"]["kind"] = {"const": kind}
    for arguments in (dict.fromkeys(keys, 1) | {"kind": "numbers"}, dict.fromkeys(keys, "1") | {"kind": "texts"}):
        assert parsed(arguments, {"oneOf": branches}).arguments == arguments


@pytest.mark.parametrize(
    ("schema", "required", "given"),
    [
        *(({"type": kind}, [], {}) for kind in ("integer", "number", "boolean", "array", "object")),
        ({"enum": ["a", "b"]}, [], {}),
        ({"type": "string"}, [], {"extra": ""}),
        ({"type": ["integer", "null"]}, ["extra"], {"extra": None}),
        ({"type": "integer"}, ["extra"], {"extra": ""}),
    ],
)
def test_an_empty_value(schema, required, given):
    parameters = {"properties": {"extra": schema, "path": {"type": "string"}}, "required": required}
    assert parsed({"extra": "", "path": "a"}, parameters).arguments == given | {"path": "a"}


@pytest.mark.parametrize(
    "rest",
    [
        {"patternProperties": {"^(a|a)+$": {}}},
        {"$defs": {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}},
        {"minProperties": "many"},
    ],
    ids=["slow pattern", "slow references", "faulty"],
)
def test_a_schema_that_cannot_be_checked_gives_the_likeliest_types(rest):
    schema = properties(n=["integer", "string"]) | rest | ({"$ref": "#/$defs/d0"} if "$defs" in rest else {})
    arguments = {"n": 1, "a" * 60 + "!": "x"}
    assert parsed(arguments, schema).arguments == arguments
