"""K/V is saved only when it is about to be overwritten, and whatever is reused is the text's own."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from strata_jax.engine import prefill
from strata_jax.engine.prefix_cache import PrefixCache
from strata_jax.engine.request import Generation
from strata_jax.options import GenerateOptions
from strata_jax.placement.workspace import KV_BLOCK
from tests.engine.support import SAMPLED, as_on_a_gpu, bits, load, random_ids, runner_of
from tests.text.vocabularies import tokenizer

CAPACITY, CHUNK = 16 * KV_BLOCK, 2 * KV_BLOCK
BLOCK_BYTES = 8 * KV_BLOCK


def keys_of(tokens):
    """A number for each position that, like a real key, depends on all tokens up to it."""
    return np.cumsum((np.array(tokens, np.int64) + 1) * np.arange(1, len(tokens) + 1))


class Runner:
    """In place of a model. It checks each position that it is told has been read."""

    def __init__(self, slots):
        shape = SimpleNamespace(slots=slots, capacity=CAPACITY)
        self.plan = SimpleNamespace(shape=shape, chunk=CHUNK, prompts_in_windows=False)
        self.keys = np.zeros((slots, CAPACITY), np.int64)
        self.saves = self.loads = 0
        self.attach = self.begin = self.fill_drafter = self.fill_own_proposer = self.restore_recurrent = mock.Mock()

    def compute(self, slot, tokens, start, end):
        expected = keys_of(tokens)
        np.testing.assert_array_equal(self.keys[slot, :start], expected[:start])
        self.keys[slot, start:end] = expected[start:end]

    def prefill(self, span, _):
        self.compute(span.slot, span.tokens, span.start, span.start + span.length)
        return mock.Mock()

    def snapshot_recurrent(self, _):
        return []

    def read_block(self, slot, index):
        return [self.keys[slot].reshape(-1, KV_BLOCK)[index].copy()]

    def write_block(self, slot, index, block):
        self.keys[slot].reshape(-1, KV_BLOCK)[index] = block[0]
        self.loads += 1

    def fetch(self, arrays):
        self.saves += len(arrays)
        return arrays


class Session:
    def __init__(self, slots, memory=1 << 30):
        self.runner = Runner(slots)
        self.cache = PrefixCache(self.runner, memory)
        self.free = set(range(slots))

    def begin(self, prompt, reply=()):
        """The request, and its work as a generator."""
        request = Generation(prompt, GenerateOptions(), CAPACITY, tokenizer("tagged"), None)
        request.slot = self.cache.choose_slot(request.prompt, len(prompt), sorted(self.free))
        self.free.remove(request.slot)
        return request, self._work(request, [*prompt, *reply])

    def _work(self, request, text):
        yield from prefill.prompt(self.runner, self.cache, request)
        for start in range(request.num_computed, len(text) - 1, 100):
            end = min(start + 100, len(text) - 1)
            self.cache.prepare(request.slot, end)
            self.runner.compute(request.slot, text, start, end)
            yield True
        self.cache.save(request.slot, text, len(text) - 1, 0)

    def run(self, prompt, reply=(), *, stays=False):
        """Returns the tokens reused, and the blocks saved and loaded."""
        self.runner.saves = self.runner.loads = 0
        request, work = self.begin(prompt, reply)
        list(work)
        if not stays:
            self.free.add(request.slot)
        return request.result.reused_tokens, self.runner.saves, self.runner.loads


LONG = random_ids(10 * KV_BLOCK + 50)
LONG_SNAPSHOTS = 4  # at most; each holds its tokens
TITLE = random_ids(100, seed=1)


def test_the_next_turn_copies_nothing():
    session = Session(slots=2)
    assert session.run(LONG) == (0, 0, 0)
    assert session.run(LONG + TITLE) == (len(LONG) - 1, 0, 0)


def test_a_short_request_displaces_one_block_of_a_conversation_that_memory_could_not_hold():
    token_bytes = 4 * LONG_SNAPSHOTS * len(LONG)
    session = Session(slots=1, memory=token_bytes + 2 * BLOCK_BYTES)
    session.run(LONG)
    assert session.run(TITLE) == (0, 1, 0)
    assert session.run([*LONG, *range(20)]) == (len(LONG) - 1, 1, 1)


def test_a_growing_reply_saves_each_block_before_it_reaches_it():
    session = Session(slots=1)
    session.run(LONG)
    assert session.run(TITLE, random_ids(3 * KV_BLOCK, seed=2)) == (0, 4, 0)
    assert session.run([*LONG, *range(20)]) == (len(LONG) - 1, 4, 4)


def test_a_branch_from_a_busy_slot_is_copied_within_the_device():
    session = Session(slots=2)
    session.run(LONG, stays=True)
    assert session.run(LONG + TITLE) == (len(LONG) - 1, 0, 11)


def test_an_empty_slot_is_taken_before_one_whose_text_would_be_lost():
    session = Session(slots=2)
    session.run(LONG, TITLE * 4)
    assert session.run(LONG[: 10 * KV_BLOCK + 1] + TITLE) == (10 * KV_BLOCK, 0, 10)


def test_a_hooked_request_saves_the_whole_slot_since_that_is_wiped_after_it():
    session = Session(slots=1)
    session.run(LONG)
    request, work = session.begin(TITLE)
    request.attachment = mock.Mock()
    next(each for each in work if request.num_computed)
    session.runner.keys[:], session.free = 0, {0}
    assert session.run([*LONG, *range(20)]) == (len(LONG) - 1, 0, 11)


def test_other_requests_get_a_turn_after_each_chunks_worth_of_copies():
    session = Session(slots=1)
    session.run(LONG)
    session.run(random_ids(len(LONG), seed=3))
    session.runner.saves = 0
    _, work = session.begin([*LONG, *range(20)])
    saves = [session.runner.saves for _ in work]
    assert saves[-1] == 11 and np.diff([0, *saves]).max() == CHUNK // KV_BLOCK


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_turns_edits_and_cancellations_reuses_only_the_texts_own_keys(seed):
    rng = np.random.default_rng(seed)
    session = Session(slots=1 + seed % 3, memory=int(rng.choice([60, 200, 2000])) * BLOCK_BYTES)
    texts, running, reused = [[]], [], 0

    def some_ids(most):
        return rng.integers(1000, size=rng.integers(9, most)).tolist()

    for _ in range(600):
        if session.free and (not running or rng.random() < 0.3):
            old = texts[rng.integers(-min(6, len(texts)), 0)]
            kept = old if rng.random() < 0.6 else old[: rng.integers(len(old) + 1)]
            prompt, reply = kept[: CAPACITY - 1200] + some_ids(700), some_ids(500)
            texts.append(prompt + reply)
            running.append(session.begin(prompt, reply))
        request, work = chosen = running[rng.integers(len(running))]
        if rng.random() < 0.03 or not next(work, False):
            running.remove(chosen)
            session.free.add(request.slot)
            reused += request.result.reused_tokens
    assert reused > 20 * KV_BLOCK
    assert min(session.runner.saves, session.runner.loads) > 10


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_conversation_has_the_same_bits_after_others_have_had_its_slot(tiny_model, fused):
    """On a real engine. One of the others grows into the second block while it decodes."""
    turn = SAMPLED | {"max_new_tokens": 12}
    options = {"max_context": 3 * KV_BLOCK - 16, "prefill": 128, "batch": 1, "kv": "int8", "reuse": True}
    with load(tiny_model("tiny-qwen4exp"), **options) as engine:
        if fused:
            as_on_a_gpu(engine, fused=True)
        prompt = random_ids(2 * KV_BLOCK + 30)
        first = engine.generate(prompt, **turn)
        with mock.patch.object(runner_of(engine), "read_block", wraps=runner_of(engine).read_block) as read:
            engine.generate(random_ids(40, seed=1), **turn)
            assert [call.args for call in read.call_args_list] == [(0, 0)]
            grown = engine.generate(random_ids(110, seed=2), **turn | {"max_new_tokens": 160})
            assert read.call_args.args == (0, 1)
        again = engine.generate(prompt, **turn)
        assert (again.reused_tokens, bits(again), again.from_draft) == (len(prompt) - 8, bits(first), first.from_draft)
        assert bits(engine.generate(random_ids(110, seed=2), **turn | {"max_new_tokens": 160})) == bits(grown)
