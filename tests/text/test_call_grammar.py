import itertools
import json

import jsonschema
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.text import Grammar, ReplyParser, ToolCall
from strata_jax.text.lark import Calls
from tests.hub import NEEDS_TOKENIZERS
from tests.text.vocabularies import SIZE, allowed, tokenizer

pytestmark = NEEDS_TOKENIZERS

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
        if not allowed(grammar)[id]:
            return False
        grammar.advance(id)
    return True


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_random_allowed_tokens_make_a_valid_call(seed, tagged):
    words, random, ids = tokenizer("tagged"), np.random.default_rng(seed), []
    forced = grammar(tagged=tagged, required=True)
    while not ids or ids[-1] not in words.end_ids:
        ids.append(random.choice(np.flatnonzero(allowed(forced))))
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
        ({}, "<function=weather>\n</function>", False),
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


def written(arguments, tagged):
    """A call of f, from pairs of a key and a value that is not a string."""
    if tagged:
        parameters = "".join(f"<parameter={key}>\n{json.dumps(value)}\n</parameter>\n" for key, value in arguments)
        return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"
    members = ", ".join(f'"{key}": {json.dumps(value)}' for key, value in arguments)
    return f'<tool_call>\n{{"name": "f", "arguments": {{{members}}}}}\n</tool_call>'


def takes(parameters, text, tagged):
    calls = Calls([{"name": "f", "parameters": parameters, "strict": True}], tagged, required=True, parallel=False)
    return accepts(Grammar(tokenizer("tagged"), SIZE, None, calls=calls), text)


@pytest.mark.parametrize("tagged", [True, False])
def test_parameters_come_in_any_order_once_each_and_with_the_required(tagged):
    parameters = {"properties": {key: {"type": "integer"} for key in "abc"}, "required": ["b"]}
    for keys in itertools.chain(*(itertools.product("abc", repeat=count) for count in range(4))):
        right = "b" in keys and len(set(keys)) == len(keys)
        assert takes(parameters, written([(key, 1) for key in keys], tagged), tagged) == right, keys


@pytest.mark.parametrize("tagged", [True, False])
def test_more_parameters_than_a_rule_has_bits(tagged):
    keys = [f"p{number}" for number in range(68)]
    parameters = {"properties": {key: {"type": "null"} for key in keys}, "required": keys[:66]}
    given = [(key, None) for key in ["p67", *keys[63::-1], "p64", "p65"]]
    assert takes(parameters, written(given, tagged), tagged)
    assert not takes(parameters, written(given[:-1], tagged), tagged)


@pytest.mark.parametrize(
    ("text", "accepted"),
    [("+a\n+b c\nEnd", True), ("+a\nEnd\n", True), ("+a\n", False), ("a\nEnd", False)],
)
def test_a_string_with_a_grammar_of_its_own(text, accepted):
    lark = 'start: line+ "End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'
    parameters = {"properties": {"input": {"type": "string", "x-lark": lark}}, "required": ["input"]}
    call = f"<tool_call>\n<function=f>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert takes(parameters, call, tagged=True) == accepted


@pytest.mark.parametrize("reasoning", ["", "Hm.</think>"])
def test_with_no_function_to_call_only_text_is_left(reasoning):
    def fits(text):
        calls = Calls([], tagged=True, required=False, parallel=False)
        return accepts(Grammar(tokenizer("tagged"), SIZE, None, after_reasoning=bool(reasoning), calls=calls), text)

    assert fits(f"{reasoning}Just <b>words</b>.")
    assert not any(map(fits, [reasoning + LOOSE, LOOSE, reasoning + LOOSE.replace("<tool_call>", "")]))


LIST = 'root ::= item ("," item)*  # a comment\nitem ::= [a-z]{2} | "(" root ")"'


@pytest.mark.parametrize("reasoning", ["", "Hm.</think>\n\n"])
@pytest.mark.parametrize(("text", "accepted"), [("ab,(cd,ef)", True), ("ab,(cd", False), ("abc", False)])
def test_gbnf(reasoning, text, accepted):
    gbnf = Grammar(tokenizer("tagged"), SIZE, None, after_reasoning=bool(reasoning), gbnf=LIST)
    assert accepts(gbnf, reasoning + text) == accepted


def rule_chain(length):
    return "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(length)) + f'r{length} ::= "b"'


def test_a_chain_of_rules_is_followed_up_to_the_limit():
    assert accepts(Grammar(tokenizer("tagged"), SIZE, None, gbnf=rule_chain(498)), "a" * 498 + "b")


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ('start ::= "a"', "No 'root' rule"),
        ('root ::= "a', "not valid GBNF"),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "not valid GBNF"),
        (rule_chain(499), "500 rules"),
    ],
    ids=lambda each: each[:20],
)
def test_bad_gbnf_is_refused(gbnf, cause):
    with pytest.raises(StrataError, match=cause):
        Grammar(tokenizer("tagged"), SIZE, None, gbnf=gbnf)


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
    assert allowed(Grammar(tokenizer("tagged"), SIZE, chain(longest, link))).any()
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
