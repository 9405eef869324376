from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from experiments.agent_workload import TARGET, replay, reused_share, session, work
from strata_jax.engine import prefill
from strata_jax.engine.prefix_cache import PrefixCache
from strata_jax.engine.request import Generation
from strata_jax.options import GenerateOptions, LoadOptions
from strata_jax.placement.workspace import KV_BLOCK
from strata_jax.text import ChatTemplate
from strata_jax.text.branch_points import branch_points
from tests.checkpoint.files import SMALL
from tests.text.vocabularies import tokenizer, vocabulary

CHECKPOINT_BYTES, BYTES_PER_TOKEN = 120 << 20, 28 << 10  # of the order of a full-size model's


@pytest.mark.slow
def test_a_short_session_on_an_engine(tiny_model, tmp_path):
    path = tiny_model("tiny-qwen35moe", f32=True, mtp="none", **SMALL | {"vocab": 1024})
    assert work(path, {"max_context": 2048, "prefill": 96, "spec": 1}, tmp_path, turns=10, scale=0.02)
    assert "drops reasoning" in (tmp_path / "report.md").read_text()


class EngineWithoutAModel:
    """The real prefill and cache, over a runner that computes nothing and whose snapshots are of full size."""

    def __init__(self, slots):
        shape = SimpleNamespace(slots=slots, capacity=131072)
        self.runner = mock.Mock(
            plan=SimpleNamespace(shape=shape, chunk=4096, stages=[0], prompts_in_windows=False),
            read_block=lambda *_: [SimpleNamespace(nbytes=KV_BLOCK * BYTES_PER_TOKEN)],
            snapshot_recurrent=lambda _: [SimpleNamespace(nbytes=CHECKPOINT_BYTES)],
            fetch=lambda arrays: arrays,
        )
        self.cache = PrefixCache(self.runner, LoadOptions().reuse_memory)
        self.template = ChatTemplate(vocabulary("tagged"), tokenizer("tagged"))

    def encode(self, messages, **variables):
        return self.template.encode(messages, **variables)

    def generate(self, ids, **_):
        request = Generation(ids.tolist(), GenerateOptions(), len(ids) + 50, tokenizer("tagged"), None)
        request.branch_points = branch_points(request.prompt, self.template, tokenizer("tagged"))
        request.slot = self.cache.choose_slot(request.prompt, len(ids), range(self.runner.plan.shape.slots))
        list(prefill.prompt(self.runner, self.cache, request))
        self.cache.prepare(request.slot, len(ids) + 50)
        self.cache.save(request.slot, np.pad(ids, (0, 50)), len(ids) + 49, 0)
        assert self.cache.held_bytes <= self.cache.memory
        return request.result


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("keep_reasoning", [True, False])
@pytest.mark.hub(name="tokenizer.json")
def test_the_default_memory_is_enough_at_full_size(slots, keep_reasoning):
    engine = EngineWithoutAModel(slots)
    rows = replay(engine, list(session(turns=30, scale=1)), keep_reasoning=keep_reasoning)
    assert len(rows) * CHECKPOINT_BYTES > 2 * engine.cache.memory  # so it has had to evict
    assert reused_share(rows) >= TARGET
    assert reused_share([row for row in rows if row.kind == "edit"]) >= TARGET


@pytest.mark.hub(name="tokenizer.json")
def test_a_conversation_larger_than_the_default_memory_outlasts_titles_and_sub_agents_in_its_slot():
    engine = EngineWithoutAModel(slots=1)
    rows = replay(engine, list(session(turns=30, scale=9)), keep_reasoning=True)
    assert max(row.prompt_tokens for row in rows) * BYTES_PER_TOKEN > engine.cache.memory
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
