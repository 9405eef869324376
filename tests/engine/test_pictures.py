"""Pictures in the engine, on random weights."""

import hashlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from strata_jax import Engine, StrataError
from strata_jax.runtime import pictures as runtime_pictures
from strata_jax.text.pictures import Picture, PlacedPicture, Prompt
from tests.engine.support import (
    GOLDEN,
    PLAIN,
    PROMPT,
    SAMPLED,
    as_on_a_gpu,
    assert_varied,
    bits,
    forget_conversations,
    load,
    random_ids,
    runner_of,
    watching_compilations,
)
from tests.model.support import assert_close, golden, pictures_of

PAD = 1015
REPLY = SAMPLED | {"max_new_tokens": 12, "logprobs": 3}


def picture(rows, columns, seed=0):
    return Picture(np.random.default_rng(seed).integers(256, size=(32 * rows, 32 * columns, 3), dtype=np.uint8))


def prompt_of(*parts):
    """From lists of ids, pictures, and prompts."""
    ids, placed = [], []
    for part in parts:
        if isinstance(part, Picture):
            part = Prompt([PAD] * part.tokens, (PlacedPicture(0, part),))
        elif isinstance(part, list):
            part = Prompt(part)
        placed += [each._replace(start=len(ids) + each.start) for each in part.pictures]
        ids += part.ids
    return Prompt(ids, tuple(placed))


# The first picture lies across two chunks. The second is in the last window, with an index block that begins inside it.
FIRST_TURN = prompt_of(random_ids(20), picture(3, 7), random_ids(9, seed=1), picture(4, 2, seed=1), [7])


def conversation(engine):
    """A hash of two turns, and the tokens that the second reused."""
    first = engine.generate(FIRST_TURN, **REPLY)
    second = engine.generate(prompt_of(FIRST_TURN, first.tokens, picture(2, 5, seed=2), random_ids(11)), **REPLY)
    assert_varied(second)
    assert (first.image_tokens, second.image_tokens) == (29, 39)
    return hashlib.sha256(repr([bits(first), bits(second)]).encode()).hexdigest(), second.reused_tokens


@pytest.fixture(scope="module")
def seeing(tiny_model):
    return tiny_model("tiny-qwen4exp", encoder="tiny")


@pytest.fixture(scope="module")
def shared(seeing):
    with load(seeing, suffix_draft=0, reuse=True, image_max_tokens=100) as loaded:
        yield loaded


@pytest.fixture
def engine(shared):
    forget_conversations(shared)
    return shared


@pytest.fixture(scope="module")
def cold_hash(seeing):
    """By plain decoding, with every prompt read from its start."""
    with load(seeing, **PLAIN) as plain:
        return conversation(plain)[0]


@pytest.mark.parametrize(
    ("name", "invariant"),
    [
        ("sees-qwen4exp", True),
        pytest.param("sees-qwen4exp", False, marks=pytest.mark.slow),
        pytest.param("sees-qwen35moe", True, marks=pytest.mark.slow),
    ],
)
def test_prompts_and_steps_give_transformers_logits(name, invariant):
    wanted = golden(name)
    ids, placed = wanted["ids"].tolist(), tuple(map(PlacedPicture, (6, 25), map(Picture, pictures_of(wanted))))
    with Engine.load(GOLDEN / name, max_context=64, prefill=16, kv="f32", invariant=invariant, **PLAIN) as engine:
        assert_close(engine.logits(Prompt(ids, placed)), wanted["logits"])
        for length in range(38, len(ids)):  # the first step then reads from one to seven tokens after the picture
            result = engine.generate(Prompt(ids[:length], placed), max_new_tokens=1, logprobs=20, ignore_eos=True)
            tokens, logprobs = zip(*result.top_logprobs[0], strict=True)
            row = wanted["logits"][length - 1]
            assert_close(np.float32(logprobs), (row - np.logaddexp.reduce(row))[list(tokens)])


def test_drafts_and_reuse_keep_the_hash(engine, cold_hash):
    assert conversation(engine) == (cold_hash, len(FIRST_TURN.ids) + 11)


@pytest.mark.parametrize(
    "options",
    [
        {"prefill": 8, "spec": 1, "suffix_draft": 0, "reuse": True},
        pytest.param(
            {"prefill": 128, "spec": 8, "draft_device": 1, "draft_chain_batch": False}, marks=pytest.mark.slow
        ),
        pytest.param({"layer_split": 2, "expert_cache": 64, "spec_adapt": True, "reuse": True}, marks=pytest.mark.slow),
        pytest.param({"layer_split": 2, "device_processes": "always", "reuse": True}, marks=pytest.mark.slow),
    ],
    ids=["chunks of 8", "drafter apart", "split with a cache", "workers"],
)
def test_chunks_and_placements_keep_the_hash(seeing, cold_hash, options):
    with load(seeing, **options) as placed:
        assert conversation(placed)[0] == cold_hash


@pytest.mark.slow
def test_a_conversation_with_pictures_is_restored_from_disk(seeing, cold_hash, tmp_path):
    for _ in range(2):
        with load(seeing, **PLAIN, reuse=True, reuse_dir=tmp_path) as restarted:
            found, reused = conversation(restarted)
    assert (found, reused) == (cold_hash, len(FIRST_TURN.ids) + 12 + 10 + 11 - 8)


@pytest.mark.slow
def test_the_fused_loop_has_the_pictures_positions(seeing):
    with load(seeing, suffix_draft=0, ngram_table="device") as fusing:
        staged = fusing.generate(FIRST_TURN, **REPLY)
        fused = as_on_a_gpu(fusing, fused=True).generate(FIRST_TURN, **REPLY)
    assert fused.tokens == staged.tokens
    assert_close(np.float32(fused.logprobs), np.float32(staged.logprobs))  # a CPU rounds otherwise inside a loop


def test_text_keeps_its_bits_beside_a_picture_and_score_gives_a_replys(seeing, engine):
    with load(seeing, **PLAIN, mmproj="none") as blind:
        text_alone = blind.generate(PROMPT, **REPLY)
        with pytest.raises(StrataError, match="cannot see"):
            blind.generate(FIRST_TURN)
    with_picture, text = engine.generate_batch([FIRST_TURN, PROMPT], **REPLY)
    assert bits(text) == bits(text_alone)
    scored = engine.score(prompt_of(FIRST_TURN, with_picture.tokens))
    assert scored.logprobs[-12:].tolist() == with_picture.logprobs


def test_the_draft_head_reads_a_pictures_rows_and_positions(engine):
    one, other = (prompt_of(random_ids(20), picture(3, 7, seed), [7]) for seed in range(2))
    same = (engine.draft_logits(one) == engine.draft_logits(other)).all(1)
    assert same.tolist() == [True] * 19 + [False] * 22  # row 19 is paired with the picture's first token

    result = engine.generate(FIRST_TURN, max_new_tokens=8, ignore_eos=True, record=True)
    logits, position = engine.draft_logits(prompt_of(FIRST_TURN, result.tokens)), len(FIRST_TURN.ids) - 1
    for step in result.record[1:-1]:
        row = logits[position]
        np.testing.assert_allclose(step.probabilities[0], np.exp(row.max() - np.logaddexp.reduce(row)), rtol=1e-4)
        position += 1 + step.accepted
    assert position > len(FIRST_TURN.ids)


def test_another_picture_of_the_same_size_reuses_only_the_text_before_it(engine):
    one, other = (prompt_of(random_ids(40), picture(3, 4, seed), random_ids(30)) for seed in (3, 4))
    first, second = engine.generate(one, **REPLY), engine.generate(other, **REPLY)
    assert second.reused_tokens == 39 and second.logprobs != first.logprobs
    assert bits(second) == bits(engine.submit(other, scope="cold", **REPLY).result)


def test_a_picture_is_encoded_once_for_each_scope_while_there_is_room(engine, monkeypatch):
    pictures, large, small = runner_of(engine).pictures, picture(5, 9, seed=5), picture(1, 2, seed=5)
    monkeypatch.setattr(pictures, "_encode", encode := mock.Mock(wraps=pictures._encode))

    def encoded_for(*parts, scope=""):
        encode.reset_mock()
        engine.submit(prompt_of(*parts, [7]), scope=scope, max_new_tokens=1).result  # noqa: B018
        return encode.call_count

    assert encoded_for([1], large, [2], large) == 1
    assert encoded_for([3], large) == 0
    assert encoded_for([3], large, scope="another") == 1
    monkeypatch.setattr(runtime_pictures, "ENCODED_BYTES", 4 * large.tokens * engine.config.width)
    assert (encoded_for([4], small), encoded_for([5], large)) == (1, 1)


def test_messages_take_pil_images_and_paths(engine, tmp_path):
    image = Image.fromarray(picture(8, 8).pixels)
    image.save(tmp_path / "noise.png")

    def messages(source):
        return [{"role": "user", "content": [{"type": "image", "image": source}, {"type": "text", "text": "What?"}]}]

    results = [engine.chat(messages(image), **REPLY), engine.generate(messages(tmp_path / "noise.png"), **REPLY)]
    assert bits(results[0]) == bits(results[1]) and results[1].reused_tokens > 64
    assert results[0].image_tokens == engine.encode(messages(image)).count(PAD) == 64
    as_pads = engine.generate(engine.encode(messages(image)), **REPLY)
    assert as_pads.image_tokens == 0 and as_pads.logprobs != results[0].logprobs


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (([1], picture(2, 2)), "cannot end inside a picture"),
        ((picture(10, 11), [1]), "was not prepared for this model"),
        ((*[picture(10, 10)] * 3, [1]), "past the context of 240; .* lower --image-max-tokens"),
    ],
)
def test_a_prompt_that_cannot_be_read_is_refused(engine, parts, message):
    with pytest.raises(StrataError, match=message):
        engine.generate(prompt_of(*parts))


@pytest.mark.slow
@pytest.mark.parametrize("invariant", [True, False])
def test_after_warming_up_no_size_of_picture_compiles(seeing, invariant):
    with load(seeing, suffix_draft=0, image_max_tokens=130, invariant=invariant) as warmed:
        warmed.warm_up(time_drafts=False)
        with watching_compilations() as compiled:
            for rows, columns in ((1, 1), (3, 23), (13, 10)):
                warmed.generate(prompt_of(random_ids(32), picture(rows, columns), random_ids(9)), **REPLY)
    assert compiled == []
