"""Pictures in the engine, on random weights."""

import hashlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from strata_jax import Engine, StrataError
from strata_jax.placement import planner
from strata_jax.runtime import pictures as runtime_pictures
from strata_jax.text.pictures import Picture, PlacedPicture, Prompt
from tests.engine.seeing import PAD, SPLIT_WITH_A_CACHE, load, picture, prompt_of, seeing_model
from tests.engine.support import (
    GOLDEN,
    HAS_GPU,
    PLAIN,
    PROMPT,
    SAMPLED,
    as_on_a_gpu,
    assert_varied,
    bits,
    forget_conversations,
    random_ids,
    runner_of,
    watching_compilations,
)
from tests.model.support import assert_close, golden, pictures_of

REPLY = SAMPLED | {"max_new_tokens": 12, "logprobs": 3}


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
    return seeing_model(tiny_model)


@pytest.fixture(scope="module")
def shared(seeing):
    with load(seeing, reuse=True, image_max_tokens=100) as loaded:
        yield loaded


@pytest.fixture
def engine(shared):
    forget_conversations(shared)
    return shared


@pytest.fixture(scope="module")
def cold_hash(seeing):
    """With every prompt read from its start, in chunks of 8."""
    with load(seeing, prefill=8) as cold:
        return conversation(cold)[0]


def golden_engine(name, **options):
    """Only a CPU widens these 16-bit weights to float32."""
    return Engine.load(GOLDEN / name, main_device="cpu:0", max_context=64, prefill=16, kv="f32", **PLAIN, **options)


def golden_prompt(wanted, length=None):
    placed = map(PlacedPicture, (6, 25), map(Picture, pictures_of(wanted)))
    return Prompt(wanted["ids"][:length].tolist(), tuple(placed))


def test_a_prompt_gives_transformers_logits():
    wanted = golden("sees-qwen4exp")
    with golden_engine("sees-qwen4exp") as engine:
        assert_close(engine.logits(golden_prompt(wanted)), wanted["logits"])


@pytest.mark.slow  # the test of `score` below ties steps to prompts
@pytest.mark.parametrize(
    ("name", "invariant"), [("sees-qwen4exp", True), ("sees-qwen4exp", False), ("sees-qwen35moe", True)]
)
def test_prompts_and_steps_give_transformers_logits(name, invariant):
    wanted = golden(name)
    with golden_engine(name, invariant=invariant) as engine:
        assert_close(engine.logits(golden_prompt(wanted)), wanted["logits"])
        for length in range(38, len(wanted["ids"])):  # the first step reads from one to seven tokens after the picture
            result = engine.generate(golden_prompt(wanted, length), max_new_tokens=1, logprobs=20, ignore_eos=True)
            tokens, logprobs = zip(*result.top_logprobs[0], strict=True)
            row = wanted["logits"][length - 1]
            assert_close(np.float32(logprobs), (row - np.logaddexp.reduce(row))[list(tokens)])


def test_larger_chunks_and_reuse_keep_the_hash(engine, cold_hash):
    assert conversation(engine) == (cold_hash, len(FIRST_TURN.ids) + 11)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"prefill": 128, "spec": 8, "draft_device": "cpu:1", "draft_chain_batch": False},
        SPLIT_WITH_A_CACHE | {"reuse": True, "suffix_draft": 3},
    ],
    ids=["drafter apart", "split with a cache"],
)
def test_chunks_and_placements_keep_the_hash(seeing, cold_hash, options):
    """test_reuse_dir.py has a later stage in a worker read a picture."""
    with load(seeing, **options) as placed:
        assert conversation(placed)[0] == cold_hash


@pytest.mark.slow
def test_without_drafts_and_with_the_encoder_in_a_worker_the_hash_stays(seeing, cold_hash, monkeypatch):
    """It follows the first stage there, as with --main-device on a card for which this process cannot compile."""
    monkeypatch.setattr(planner, "needs_worker", lambda *_, **__: True)
    monkeypatch.setattr(runtime_pictures, "engine_encoder", lambda *_: pytest.fail("it was loaded in this process"))
    with load(seeing, **PLAIN, prefill=8, reuse=True) as placed:
        assert conversation(placed)[0] == cold_hash


@pytest.mark.slow
def test_the_fused_loop_has_the_pictures_positions(seeing, engine):
    staged = engine.generate(FIRST_TURN, **REPLY)
    with load(seeing, ngram_table="device") as fusing:
        fused = as_on_a_gpu(fusing, fused=True).generate(FIRST_TURN, **REPLY)
    assert fused.tokens == staged.tokens
    assert_close(np.float32(fused.logprobs), np.float32(staged.logprobs))  # a CPU rounds otherwise inside a loop


def test_text_keeps_its_bits_beside_a_picture_and_score_gives_a_replys(seeing, engine):
    """A score is read as a prompt is, and so without drafts."""
    with_picture, text = engine.generate_batch([FIRST_TURN, PROMPT], **REPLY)
    with load(seeing, mmproj="none") as blind:
        assert blind.score(PROMPT + text.tokens).logprobs[-12:].tolist() == text.logprobs
        with pytest.raises(StrataError, match="cannot see"):
            blind.generate(FIRST_TURN)
    scored = engine.score(prompt_of(FIRST_TURN, with_picture.tokens))
    assert scored.logprobs[-12:].tolist() == with_picture.logprobs


def test_the_draft_head_is_given_each_row_of_a_picture_one_position_early(engine, monkeypatch):
    drafter, filled = runner_of(engine).deployment.drafter.target, []

    def fill(state, rows, real=drafter.fill):
        filled.append(rows)
        return real(state, rows)

    monkeypatch.setattr(drafter, "fill", fill)
    engine.generate(prompt_of(random_ids(20), picture(3, 7), [7]), max_new_tokens=1)
    given = [rows.start.sum() + np.flatnonzero(rows.pictures.is_given) for rows in filled if rows.pictures]
    assert np.concatenate(given).tolist() == list(range(19, 19 + 21))


@pytest.mark.slow
def test_the_draft_head_reads_a_pictures_rows_and_positions(engine):
    one, other = (prompt_of(random_ids(20), picture(3, 7, seed), [7]) for seed in range(2))
    same = (engine.draft_logits(one) == engine.draft_logits(other)).all(1)
    assert same.tolist() == [True] * 19 + [False] * 22  # row 19 is paired with the picture's first token


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the tolerance is float32's")
def test_a_steps_drafts_have_the_positions_of_a_prompts(engine):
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
    encoder, large, small = runner_of(engine).pictures._encoder.target, picture(5, 9, seed=5), picture(1, 2, seed=5)
    monkeypatch.setattr(encoder, "encode", encode := mock.Mock(wraps=encoder.encode))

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
    ids = engine.template.prompt(messages(image)).ids
    assert results[0].image_tokens == ids.count(PAD) == 64
    as_pads = engine.generate(ids, **REPLY | {"max_new_tokens": 1})
    assert as_pads.image_tokens == 0 and as_pads.logprobs[0] != results[0].logprobs[0]
    with pytest.raises(StrataError, match="token ids cannot hold a picture"):
        engine.encode(messages(image))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (([1], picture(2, 2)), "cannot end inside a picture"),
        ((picture(10, 11), [1]), "was not prepared for this model"),
        ((*[picture(10, 10)] * 5, [1]), "past the context of 500; .* lower --image-max-tokens"),
    ],
)
def test_a_prompt_that_cannot_be_read_is_refused(engine, parts, message):
    with pytest.raises(StrataError, match=message):
        engine.generate(prompt_of(*parts))


@pytest.mark.slow
@pytest.mark.parametrize("invariant", [True, False])
def test_after_warming_up_no_size_of_picture_compiles(seeing, invariant):
    with load(seeing, image_max_tokens=130, invariant=invariant) as warmed:
        warmed.warm_up(time_drafts=False)
        with watching_compilations() as compiled:
            for rows, columns in ((1, 1), (3, 23), (13, 10)):
                warmed.generate(prompt_of(random_ids(32), picture(rows, columns), random_ids(9)), **REPLY)
    assert compiled == []
