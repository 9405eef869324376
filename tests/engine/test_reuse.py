"""Conversations are taken up again at their last snapshot."""

from unittest import mock

import pytest

from tests.engine import seeing
from tests.engine.support import (
    CHUNK,
    PROMPT,
    SAMPLED,
    bits,
    eventually,
    forget_conversations,
    load,
    random_ids,
    runner_of,
)

TURN = SAMPLED | {"max_new_tokens": 12}
SIDE_REQUESTS = [random_ids(26, seed) for seed in range(10, 18)]  # one for every slot


@pytest.fixture(scope="module")
def loaded(flash):
    with load(flash, suffix_draft=0, reuse=True) as engine:
        yield engine


@pytest.fixture
def reusing(loaded):
    forget_conversations(loaded)
    return loaded


def assert_as_cold(result, cold):
    assert cold.reused_tokens == 0
    assert (bits(result), result.from_draft) == (bits(cold), cold.from_draft)


def test_each_turn_reads_only_what_is_new(reusing, engine):
    history = PROMPT + reusing.generate(PROMPT, **TURN).tokens
    for added in (0, 3, 45):
        prompt = history + random_ids(added, added)
        result = reusing.generate(prompt, **TURN)
        assert result.reused_tokens == len(history) - 1
        assert_as_cold(result, engine.generate(prompt, **TURN))
        history = prompt + result.tokens


def test_a_regenerated_reply_has_the_same_bits(reusing):
    first, other, again = (reusing.generate(PROMPT, **TURN | {"seed": seed}) for seed in (1, 2, 1))
    assert [each.reused_tokens for each in (first, other, again)] == [0, len(PROMPT) - 8, len(PROMPT) - 8]
    assert bits(first) == bits(again) != bits(other)
    assert first.from_draft == again.from_draft


def test_a_history_without_its_reasoning_resumes_before_the_old_reply(reusing, engine):
    question = {"role": "user", "content": "Why is the sky blue, and why is a sunset red? " * 2}
    asked = reusing.encode([question]) + reusing.encode("<think>\n")
    reusing.generate(asked, **TURN)
    later = [question, {"role": "assistant", "content": "Scattering."}, {"role": "user", "content": "Go on."}]
    result = reusing.chat(later, **TURN)
    assert result.reused_tokens == len(asked) - 8
    assert_as_cold(result, engine.chat(later, **TURN))


@pytest.mark.parametrize(("edited", "reused"), [(66, 2 * CHUNK), (64, 0), (3, 0)])
def test_state_is_restored_only_where_it_was_saved(reusing, engine, edited, reused):
    """The draft head's last entry includes the token after the snapshot, so that one must match too."""
    reusing.generate(PROMPT, **TURN)
    prompt = [token ^ (place == edited) for place, token in enumerate(PROMPT)]
    result = reusing.generate(prompt, **TURN)
    assert result.reused_tokens == reused
    assert_as_cold(result, engine.generate(prompt, **TURN))


def test_two_requests_at_once_continue_one_conversation(reusing, engine):
    history = PROMPT + reusing.generate(PROMPT, **TURN).tokens
    prompts = [history + random_ids(10, seed) for seed in (1, 2)]
    for result, cold in zip(*(each.generate_batch(prompts, **TURN) for each in (reusing, engine)), strict=True):
        assert (result.reused_tokens, bits(result)) == (len(history) - 1, bits(cold))


@pytest.mark.slow
def test_short_requests_do_not_evict_the_main_chat_when_memory_is_short(tiny_model):
    """With two slots, in the shape that the tests of pictures compile."""
    model, side_requests = seeing.seeing_model(tiny_model), SIDE_REQUESTS[:4]
    with seeing.load(model) as engine:
        memory = 7 * engine.plan.snapshot_bytes + engine.plan.pools[0].page_bytes
        with seeing.load(model, reuse=True, reuse_memory=memory) as reusing:
            history = PROMPT + reusing.generate(PROMPT, **TURN).tokens
            reusing.generate_batch(side_requests, **TURN)
            eventually(lambda: reusing._loop._thread is None)
            assert memory / 2 < reusing.stats().prefix_cache_bytes <= memory
            result = reusing.generate([*history, 1, 2], **TURN)
            assert result.reused_tokens == len(history) - 1
            assert_as_cold(result, engine.generate([*history, 1, 2], **TURN))
            again = reusing.generate_batch(side_requests, max_new_tokens=1, **SAMPLED)
            assert 0 in [each.reused_tokens for each in again]


def test_without_reuse_everything_is_read_again(engine):
    first, second = (engine.generate(PROMPT, **TURN) for _ in range(2))
    assert (second.reused_tokens, bits(second)) == (0, bits(first))
    assert engine.stats().prefix_cache_bytes == 0


def test_without_memory_for_reuse_the_next_turn_is_still_reused(flash, engine):
    with load(flash, suffix_draft=0, reuse=True, reuse_memory=0) as reusing:
        history = PROMPT + reusing.generate(PROMPT, **TURN).tokens
        result = reusing.generate([*history, 1, 2], **TURN)
    assert result.reused_tokens == len(history) - 1
    assert_as_cold(result, engine.generate([*history, 1, 2], **TURN))


def test_a_request_reuses_only_what_its_own_scope_has_read(reusing):
    progress = []
    results = [reusing.submit(PROMPT, scope=scope, on_progress=progress.append, **TURN).result for scope in "aba"]
    assert [each.reused_tokens for each in results] == [0, 0, len(PROMPT) - 8]
    assert progress == [*[(read, 75, 0) for read in (0, 32, 64, 67)] * 2, (67, 75, 67)]


def test_scoring_in_between_spoils_no_conversation(reusing):
    first = reusing.generate(PROMPT, **TURN)
    reusing.generate_batch(SIDE_REQUESTS[:7], max_new_tokens=2, **SAMPLED)
    reusing.score(random_ids(100, seed=3))
    for prompt in (PROMPT, *SIDE_REQUESTS[:7]):
        assert reusing.generate(prompt, max_new_tokens=1, **SAMPLED).reused_tokens == len(prompt) - 8
    assert bits(reusing.generate(PROMPT, **TURN)) == bits(first)


def test_a_third_request_starts_where_two_were_seen_to_part(reusing, engine):
    shared = random_ids(50, seed=20)
    prompts = [shared + random_ids(70, seed) for seed in (21, 22, 23)]
    results = [reusing.generate(prompt, **TURN) for prompt in prompts]
    assert [each.reused_tokens for each in results] == [0, 0, len(shared) - 1]
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_cold(result, engine.generate(prompt, **TURN))
    assert reusing.generate(prompts[0], **TURN).reused_tokens == len(prompts[0]) - 8


def test_a_new_session_and_an_edit_start_at_the_users_message(reusing, engine):
    def said(role, text):
        return {"role": role, "content": text}

    system = said("system", "KEEP IT TIDY. " * 3)
    history = [system, said("user", "ONE"), said("assistant", "DONE. " * 4)]
    first = [*history, said("user", "X" * 40)]
    reusing.chat(first, **TURN)
    for messages in ([system, said("user", "TWO")], [*history, said("user", "Y" * 40)]):
        result = reusing.chat(messages, **TURN)
        same = [a == b for a, b in zip(reusing.encode(messages), reusing.encode(first), strict=False)]
        assert result.reused_tokens == same.index(False) - 1
        assert_as_cold(result, engine.chat(messages, **TURN))
    assert reusing.chat(first, **TURN).reused_tokens == len(reusing.encode(first)) - 8


def test_only_with_reuse_do_the_cuts_between_chunks_depend_on_earlier_prompts(reusing, engine):
    def starts_of_chunks(loaded):
        first, second = (random_ids(50, seed=20) + random_ids(70, seed) for seed in (21, 22))
        loaded.generate(first, max_new_tokens=1)
        with mock.patch.object(runner_of(loaded).prompts, "read", wraps=runner_of(loaded).prompts.read) as read:
            loaded.generate(second, max_new_tokens=1)
        return [call.args[0].start for call in read.call_args_list]

    assert starts_of_chunks(engine) == [0, CHUNK, 2 * CHUNK, 3 * CHUNK]
    assert starts_of_chunks(reusing) == [0, CHUNK, 49, 2 * CHUNK, 3 * CHUNK]
