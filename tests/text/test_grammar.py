import json
import sys

import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.text import Grammar
from tests.hub import NEEDS_TOKENIZERS
from tests.text.vocabularies import SIZE, allowed, tokenizer

pytestmark = NEEDS_TOKENIZERS

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
VALUE = '{"name": "é🦩",\n  "age": 3}'


def follow(grammar, ids):
    for id in ids:
        assert allowed(grammar)[id]
        assert not allowed(grammar)[[0, 2]].any()
        grammar.advance(id)


@pytest.mark.parametrize("seed", range(5))
def test_random_allowed_tokens_make_a_valid_value(seed):
    tagged, random, ids = tokenizer("tagged"), np.random.default_rng(seed), []
    grammar = Grammar(tagged, SIZE, SCHEMA)
    while not ids or ids[-1] not in tagged.end_ids:
        assert len(ids) < 500
        ids.append(random.choice(np.flatnonzero(allowed(grammar))))
        grammar.advance(ids[-1])
    value = json.loads(tagged.decode(ids))
    assert value.keys() == {"name", "age"}
    assert len(value["name"]) <= 5
    assert value["age"] in range(10)
    assert all(map(tagged.token_bytes, ids[:-1]))


@pytest.mark.parametrize("reasoning", ["", "Hm.</think>"])
def test_looking_ahead_gives_each_drafts_mask_and_leaves_no_trace(reasoning):
    tagged = tokenizer("tagged")
    ids, wrong = tagged.encode(reasoning + VALUE), tagged.encode("}}}")[0]
    looking, stepping = (Grammar(tagged, SIZE, SCHEMA, after_reasoning=bool(reasoning)) for _ in range(2))
    wanted = [allowed(stepping)]
    for id in ids:
        stepping.advance(id)
        wanted.append(allowed(stepping))

    def looked(drafts):
        return np.unpackbits(looking.look_ahead(drafts).view(np.uint8), axis=1, count=SIZE, bitorder="little")

    for place, id in enumerate(ids):
        np.testing.assert_array_equal(
            looked([*ids, tagged.end_ids[0], 5][place : place + 4]), wanted[place : place + 5]
        )
        if not wanted[place + 1][wrong]:
            np.testing.assert_array_equal(looked([id, wrong, id]), wanted[place : place + 2])
        looking.advance(id)


def test_only_end_tokens_follow_a_complete_value():
    grammar = Grammar(tokenizer("tagged"), SIZE, SCHEMA)
    follow(grammar, tokenizer("tagged").encode(VALUE))
    mask = allowed(grammar)
    assert (mask.dtype, mask.shape, np.flatnonzero(mask).tolist()) == (np.bool_, (SIZE,), [0, 2])


def test_whitespace_cannot_go_on_for_ever():
    grammar, (brace,), (space,) = Grammar(tokenizer("tagged"), SIZE, SCHEMA), *map(tokenizer("tagged").encode, "{ ")
    grammar.advance(brace)
    with pytest.raises(StrataError):
        for _ in range(200):
            grammar.advance(space)


@pytest.mark.parametrize("model", ["tagged", "smollm"], ids=["one token", "in pieces"])
def test_reasoning_is_free_until_it_is_closed(model):
    encode = tokenizer(model).encode
    grammar = Grammar(tokenizer(model), SIZE, SCHEMA, after_reasoning=True)
    assert np.flatnonzero(~allowed(grammar)).tolist() == [0, 2]
    follow(grammar, encode("Any words.\n</think>"))
    assert not allowed(grammar)[encode("Sure")[0]]
    follow(grammar, encode("\n\n" + VALUE))
    assert np.flatnonzero(allowed(grammar)).tolist() == [0, 2]


def test_no_token_runs_from_the_closing_tag_into_unchecked_text():
    smollm = tokenizer("smollm")
    grammar = Grammar(smollm, SIZE, SCHEMA, after_reasoning=True)
    follow(grammar, smollm.encode("</think"))
    (overshooting,) = smollm.encode("></")
    assert not allowed(grammar)[overshooting]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "colour"},
        {"$ref": "#/nowhere"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        [],
    ],
)
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(StrataError, match="JSON schema"):
        Grammar(tokenizer("tagged"), SIZE, schema)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(StrataError, match=r"strata-jax\[server\]"):
        Grammar(tokenizer("tagged"), SIZE, SCHEMA)
