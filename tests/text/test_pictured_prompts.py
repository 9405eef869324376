import dataclasses
import functools

import numpy as np
import pytest
from PIL import Image

from strata_jax import StrataError
from strata_jax.checkpoint.vocabulary import CONTROL, USER_DEFINED
from strata_jax.text import ChatTemplate, Picture, PictureLimits, PlacedPicture, Prompt, Tokenizer
from strata_jax.text.branch_points import branch_points
from tests.hub import NEEDS_TOKENIZERS
from tests.text.vocabularies import vocabulary

pytestmark = NEEDS_TOKENIZERS

START, PAD, END = VISION = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
WIDE, TALL = Image.new("RGB", (96, 64), "red"), Image.new("RGB", (32, 128), "blue")  # of 6 and 4 tokens


@functools.cache
def seeing(kind=CONTROL):
    base = vocabulary("tagged")
    words = dataclasses.replace(base, tokens=[*base.tokens, *VISION], token_types=[*base.token_types, *[kind] * 3])
    tokenizer = Tokenizer(words)
    return ChatTemplate(words, tokenizer, PictureLimits(least_tokens=1)), tokenizer


def said(*pieces, role="user", **fields):
    kinds = ["text" if isinstance(piece, str) else "image" for piece in pieces]
    return {"role": role, "content": [{"type": k, k: piece} for k, piece in zip(kinds, pieces, strict=True)], **fields}


def test_a_picture_becomes_its_pads_between_the_vision_tokens():
    template, tokenizer = seeing()
    prompt = template.prompt([said("Is ", WIDE, " like ", TALL)])
    before, between = f"<|im_start|>user\nIs {START}", f"{END} like {START}"
    whole = f"{before}{PAD * 6}{between}{PAD * 4}{END}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert prompt.ids == tokenizer.encode(whole)
    starts = [len(tokenizer.encode(text)) for text in (before, before + PAD * 6 + between)]
    assert [(each.start, each.picture.rows, each.picture.columns) for each in prompt.pictures] == [
        (starts[0], 2, 3),
        (starts[1], 4, 1),
    ]
    assert prompt.image_tokens == 10
    captioned = template.render([said(WIDE), said(TALL)], add_vision_id=True)
    assert f"user\nPicture 2: {START}{PAD}{END}<|im_end|>" in captioned


def test_pictures_follow_results_that_are_put_in_the_order_of_their_calls():
    calls = [{"id": id, "function": {"name": "look"}} for id in "ab"]
    results = [said(TALL, role="tool", tool_call_id="b"), said(WIDE, role="tool", tool_call_id="a")]
    prompt = seeing()[0].prompt([said("Look."), {"role": "assistant", "tool_calls": calls}, *results])
    assert [each.picture.tokens for each in prompt.pictures] == [6, 4]


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
def test_text_that_spells_a_vision_token_stays_text(kind):
    template, tokenizer = seeing(kind)
    spelled = "".join(VISION)
    messages = [said(spelled), said(spelled, role="assistant"), said("<|image", "_pad|>", WIDE, spelled)]
    tokens = [tokenizer.token_text(id) for id in template.prompt(messages).ids]
    assert [token for token in tokens if token in VISION] == [START, *[PAD] * 6, END]


def test_branch_points_count_the_pictures_tokens():
    template, tokenizer = seeing()
    prompt = template.prompt([said("Hi.", role="system"), said(WIDE), said("Red.", role="assistant"), said(TALL)])
    points = branch_points(np.array(prompt.ids), template, tokenizer)
    assert points[:2] == [each.start - 1 for each in prompt.pictures]
    assert points[2] > prompt.pictures[1].end


def test_a_picture_is_never_lost_in_silence():
    template, tokenizer = seeing()
    with pytest.raises(StrataError, match=r"messages\[0\]: this model cannot see, as it has no picture encoder"):
        ChatTemplate(vocabulary("tagged"), tokenizer).prompt([said(WIDE)])
    with pytest.raises(StrataError, match="token ids cannot hold a picture"):
        template.encode([said(WIDE)])
    with pytest.raises(StrataError, match="does not show each picture once"):
        template.with_source("{{ messages[0].content[:9] }}").prompt([said("Look at this:", WIDE)])
    with pytest.raises(StrataError, match="only a user's message or a tool's result"):
        template.prompt([said(WIDE, role="system"), said("Hi")])
    with pytest.raises(StrataError, match="tokens 3 to 5 of 4"):
        Prompt([0] * 4, (PlacedPicture(3, Picture(np.zeros((32, 64, 3), np.uint8))),))
