import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_jax import StrataError
from strata_jax.checkpoint.vocabulary import Vocabulary
from strata_jax.text import TextStream, Tokenizer
from tests.hub import NEEDS_TOKENIZERS
from tests.text.vocabularies import seeded, tokenizer

pytestmark = NEEDS_TOKENIZERS

PIECES = [b"a", b"b", b"ab", b"bab", b"\xc3", b"\xa9", b"\xf0", b"\x9f"]
SMALL = Tokenizer(Vocabulary(model="llama", tokens=["a", "b", "ab", "bab", "<0xC3>", "<0xA9>", "<0xF0>", "<0x9F>"]))


@seeded
@given(ids=st.lists(st.integers(0, 7), max_size=20), stop=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_pieces_join_to_the_text_before_the_first_stop(ids, stop):
    stream, shown, text = TextStream(SMALL, stop), "", ""
    for count, id in enumerate(ids, 1):
        shown += stream.push(id)
        text = b"".join(PIECES[id] for id in ids[:count]).decode(errors="replace")
        starts = [text.find(string) for string in stop if string in text]
        assert stream.stopped == bool(starts)
        if starts:
            text = text[: min(starts)]
            assert stream.push(0) == ""
            break
    assert shown + stream.finish() == text


def test_a_character_over_several_tokens_comes_whole():
    smollm = tokenizer("smollm")
    stream = TextStream(smollm)
    pieces = [stream.push(id) for id in smollm.encode("🦩")]
    assert len(pieces) > 1
    assert pieces == [""] * (len(pieces) - 1) + ["🦩"]


def test_text_is_held_only_while_it_could_be_a_stop_string():
    stream = TextStream(SMALL, ["abb"])
    assert [stream.push(id) for id in (1, 2, 0)] + [stream.finish()] == ["b", "", "ab", "a"]


def test_an_empty_stop_string_is_refused():
    with pytest.raises(StrataError, match="stop string"):
        TextStream(SMALL, [""])
