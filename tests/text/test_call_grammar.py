import json

import jsonschema
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.text import Grammar, ReplyParser, ToolCall
from strata_jax.text.lark import Calls
from tests.text.vocabularies import tokenizer

SIZE = 49_200
PROPERTIES = {
    "city": {"type": "string", "minLength": 1, "maxLength": 4},
    "unit": {"$ref": "#/$defs/unit"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    "note": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["city", "unit", "days", "code"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "7"]}},
}
WEATHER = {"name": "weather", "parameters": SCHEMA, "strict": True}
LOOSE = "<tool_call>\n<function=run>\n<parameter=any>\nls\n</parameter>\n</function>\n</tool_call>"


def grammar(schema=None, *, reasoning=False, tagged=True, required=False, parallel=False):
    calls = Calls([WEATHER] if required else [WEATHER, {"name": "run"}], tagged, required, parallel)
    return Grammar(tokenizer("tagged"), SIZE, schema, after_reasoning=reasoning, calls=calls)


def accepts(grammar, text):
    for id in [*tokenizer("tagged").encode(text), 2]:
        if not grammar.allowed()[id]:
            return False
        grammar.advance(id)
    return True


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_random_allowed_tokens_make_a_valid_call(seed, tagged):
    words, random, ids = tokenizer("tagged"), np.random.default_rng(seed), []
    forced = grammar(tagged=tagged, required=True)
    while not ids or ids[-1] not in words.end_ids:
        ids.append(random.choice(np.flatnonzero(forced.allowed())))
        forced.advance(ids[-1])
    parser = ReplyParser(in_reasoning=False, tools=[WEATHER])
    [call] = parser.push(words.decode(ids)) + parser.finish()
    assert isinstance(call, ToolCall)
    jsonschema.validate(call.arguments, SCHEMA)


@pytest.mark.parametrize(
    ("rules", "text", "accepted"),
    [
        ({}, "Just <b>words</b>.", True),
        ({}, "", True),
        ({}, f"On it.\n\n{LOOSE}", True),
        ({}, LOOSE.replace("run", "weather"), False),
        ({}, LOOSE.replace("run", "other"), False),
        ({}, LOOSE.replace("run", "weather").removeprefix("<tool_call>"), False),
        ({}, f"{LOOSE}\n{LOOSE}", False),
        ({"parallel": True}, f"{LOOSE}\n{LOOSE}", True),
        ({"required": True}, "Just words.", False),
        ({"reasoning": True}, f"Hm.\n</think>\n\n{LOOSE}", True),
        ({"reasoning": True}, f"Hm.\n{LOOSE}", True),
        ({"reasoning": True}, "Hm.\n" + LOOSE.replace("run", "weather"), False),
        ({"reasoning": True}, "Hm.", False),
        ({"reasoning": True, "schema": {"type": "integer"}}, "Hm.</think>\n\n7", True),
        ({"reasoning": True, "schema": {"type": "integer"}}, f"Hm.</think>\n\n{LOOSE}", True),
        ({"reasoning": True, "schema": {"type": "integer"}}, "Hm.</think>\n\nSeven", False),
        ({"schema": {"type": "array"}}, json.dumps([[1, {"a": 2}]], indent=4), True),
        ({"schema": {"type": "array"}}, "[1,\n\n\n2]", False),
    ],
)
def test_what_a_reply_may_be(rules, text, accepted):
    assert accepts(grammar(**rules), text) == accepted


def chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


LINKS = {
    "alias": (lambda rest: rest, 330),
    "object": (lambda rest: {"type": "object", "properties": {"next": rest}}, 198),
    "array": (lambda rest: {"type": "array", "items": rest}, 248),
    "union": (lambda rest: {"anyOf": [rest, {"type": "boolean"}]}, 198),
}


@pytest.mark.parametrize("kind", LINKS)
def test_a_chain_of_references_is_followed_up_to_the_limit(kind):
    link, longest = LINKS[kind]
    assert Grammar(tokenizer("tagged"), SIZE, chain(longest, link)).allowed().any()
    with pytest.raises(StrataError, match="too large"):
        Grammar(tokenizer("tagged"), SIZE, chain(1000, link))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {f"p{n}": {} for n in range(1001)}}, "1,000 properties"),
        ({"required": [f"p{n}" for n in range(1001)]}, "1,000 properties"),
        ({"const": {f"p{n}": 1 for n in range(1001)}}, "1,000 properties"),
        ({"patternProperties": {f"^{n}$": {} for n in range(101)}}, "100 patterns"),
        ({"allOf": [{"pattern": str(n)} for n in range(18)]}, "16 intersections"),
        ({"enum": list(range(20_001))}, "20,000 values"),
        ({"description": "a" * 10**6}, "1,000,000 characters"),
        (json.loads('{"items": ' * 101 + "{}" + "}" * 101), "100 levels"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_large_schema_is_refused_as_a_reply_and_as_a_call(schema, cause):
    calls = Calls([WEATHER | {"parameters": schema}], tagged=True, required=True, parallel=False)
    with pytest.raises(StrataError, match=cause):
        Grammar(tokenizer("tagged"), SIZE, schema)
    with pytest.raises(StrataError, match=cause):
        Grammar(tokenizer("tagged"), SIZE, None, calls=calls)


def test_many_parameters_that_refer_to_one_large_object_are_refused():
    large = {"properties": {f"p{n}": {} for n in range(600)}}
    schema = {"properties": {f"p{n}": {"$ref": "#/$defs/large"} for n in range(50)}, "$defs": {"large": large}}
    calls = Calls([WEATHER | {"parameters": schema}], tagged=True, required=True, parallel=False)
    with pytest.raises(StrataError, match="5,000 properties"):
        Grammar(tokenizer("tagged"), SIZE, None, calls=calls)
