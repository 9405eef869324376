"""The session on a scheduler alone. The manual's command, in tests/manual/, runs it on an engine."""

import numpy as np
import pytest

from experiments.agent_workload import TARGET, replay, reused_share, session
from strata_jax.conversations.prefix_cache import CacheLimits
from strata_jax.engine.generation import Generation
from strata_jax.engine.scheduler import Limits, Scheduler
from strata_jax.options import GenerateOptions
from strata_jax.runtime.work import Outcome, Pass, StepResult
from strata_jax.text import ChatTemplate
from strata_jax.text.branch_points import branch_points
from tests.text.vocabularies import tokenizer, vocabulary

SNAPSHOT_BYTES, BYTES_PER_TOKEN = 120 << 20, 28 << 10  # of the order of a full-size model's
MEMORY = 2 << 30


class EngineWithoutAModel:
    """The real scheduler, with full-size pages and snapshots in 2 GiB of RAM, over a runner that computes nothing."""

    def __init__(self, slots):
        cache = CacheLimits(256, 256 * BYTES_PER_TOKEN, SNAPSHOT_BYTES, MEMORY, idle_frames=280, conversations=slots)
        self.scheduler = Scheduler(Limits(slots, 4096, 8, 136, frames=620, shares_slots=True, reuse=True, cache=cache))
        self.template = ChatTemplate(vocabulary("tagged"), tokenizer("tagged"))

    def encode(self, messages, **variables):
        return self.template.encode(messages, **variables)

    def generate(self, ids, **_):
        request = Generation(ids.tolist(), GenerateOptions(), None, len(ids) + 1, tokenizer("tagged"), 1000)
        request.branch_points = branch_points(request.prompt, self.template, tokenizer("tagged"))
        self.scheduler.submit(request)
        while not request.done:
            work, outcome = self.scheduler.schedule(), Outcome()
            if chunk := work.chunk:
                outcome.passes = [Pass(chunk.length, 0, {}, None, [])]
            for wish in work.decode:
                rows = len(wish.tokens) - wish.num_computed
                outcome.steps = [{wish.request: StepResult([0] * rows, [0] * rows, None, rows, None, {}, [], [], [])}]
            self.scheduler.record(work, outcome)
        self.scheduler.housekeeping()
        assert self.scheduler.prefix_cache.held_bytes <= MEMORY
        return request.result


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("keep_reasoning", [True, False])
@pytest.mark.hub(name="tokenizer.json")
def test_two_gib_are_enough_at_full_size(slots, keep_reasoning):
    engine = EngineWithoutAModel(slots)
    rows = replay(engine, list(session(turns=30, scale=1)), keep_reasoning=keep_reasoning)
    assert len(rows) * SNAPSHOT_BYTES > 2 * MEMORY  # so it has had to evict
    assert reused_share(rows) >= TARGET
    assert reused_share([row for row in rows if row.kind == "edit"]) >= TARGET


@pytest.mark.hub(name="tokenizer.json")
def test_a_conversation_larger_than_that_outlasts_titles_and_sub_agents():
    engine = EngineWithoutAModel(slots=1)
    rows = replay(engine, list(session(turns=30, scale=9)), keep_reasoning=True)
    assert max(row.prompt_tokens for row in rows) * BYTES_PER_TOKEN > MEMORY
    assert reused_share(rows) >= TARGET


@pytest.mark.parametrize("tool_turns", [0, 2, 20])
@pytest.mark.parametrize("question", ["Fix it.", "Fix it. " * 300], ids=["short", "long"])
@pytest.mark.parametrize("later", ["new session", "follow-up"])
@pytest.mark.hub(name="tokenizer.json")
def test_what_is_shared_outlasts_a_tool_loop(tool_turns, question, later):
    """This template drops the loop's reasoning once the user speaks again."""

    def said(role, text):
        return {"role": role, "content": text}

    def generate(messages):
        ids = np.array(engine.encode(messages))
        return ids, engine.generate(ids).reused_tokens

    engine, messages = EngineWithoutAModel(slots=1), [said("system", "Be tidy. " * 300), said("user", question)]
    last_ids, _ = generate(messages)
    for _ in range(tool_turns):
        messages += [said("assistant", "Look.") | {"reasoning_content": "Hm."}, said("tool", "A file. " * 300)]
        last_ids, _ = generate(messages)
    kept = messages[:1] if later == "new session" else [*messages, said("assistant", "Done.")]
    ids, reused = generate([*kept, said("user", "Now test.")])
    shared = [ours == theirs for ours, theirs in zip(ids, last_ids, strict=False)].index(False)
    assert reused >= shared - 8 > 800
