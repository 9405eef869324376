"""Every slot drafts with the one shared head, whatever its type and token map."""

import jax
import numpy as np
import pytest

from strata_jax import StrataError
from tests.engine.support import HAS_GPU, SAMPLED, SECOND, bits, load, random_ids, runner_of

PROMPTS = [random_ids(8, seed) for seed in range(8)]  # the first round reads 8 tokens, so no chunk is compiled
SUBSET = np.random.default_rng(0).permutation(1024)[:640].tolist()
REQUEST = SAMPLED | {"max_new_tokens": 12, "temperature": 2, "record": True}
ONE_THIN_LAYER = {"layers": 1, "heads": 2, "kv_heads": 1, "k_heads": 1, "v_heads": 1}


@pytest.fixture
def quantised(monkeypatch):
    """Widened to float32, all types would be one."""
    monkeypatch.setattr("strata_jax.placement.arithmetic._WIDEN_UP_TO", 0)


def drafts(result):
    return [(each.drafts, each.probabilities) for each in result.record]


@pytest.mark.parametrize(
    ("stored", "subset", "held"),
    [
        pytest.param("Q5_K", False, "Q5_K", marks=pytest.mark.slow),
        pytest.param("IQ4_XS", True, "IQ4_XS", marks=pytest.mark.slow),
        ("Q5_K", True, "Q4_0"),
    ],
    ids=["whole-Q5_K", "subset-of-IQ4_XS", "subset-requantised"],
)
@pytest.mark.usefixtures("quantised")
def test_each_slot_drafts_as_a_lone_request_does(tiny_model, tmp_path, stored, subset, held):
    (tmp_path / "subset.txt").write_text(" ".join(map(str, SUBSET)))
    options = {"draft_vocab": tmp_path / "subset.txt" if subset else None, "draft_head_type": held * (held != stored)}
    model = tiny_model("tiny-qwen35", **ONE_THIN_LAYER, out=stored)
    with load(model, batch_mtp=True, suffix_draft=0, **options) as engine:
        head = runner_of(engine).deployment.drafter.target.weights.head
        assert (head.head.output.layout.type, head.head.output.layout.rows) == (held, 640 if subset else 1024)
        plain = engine.generate(PROMPTS[0], **REQUEST, drafter=lambda _: [])
        alone = [engine.generate(prompt, **REQUEST) for prompt in PROMPTS]
        assert bits(alone[0]) == bits(plain)

        closed = engine.stream(PROMPTS[0], **REQUEST)
        next(closed)
        closed.close()
        list(closed)
        assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(head))

        requests = [engine._generation(prompt, REQUEST) for prompt in PROMPTS]
        engine._run(requests)
    assert sorted(request.slot for request in requests) == list(range(8))
    for request, wanted in zip(requests, alone, strict=True):
        assert (bits(request.result), drafts(request.result)) == (bits(wanted), drafts(wanted))
        assert request.result.drafts_accepted
    drafted = {token for request in requests for tokens, _ in drafts(request.result) for token in tokens}
    assert (drafted <= set(SUBSET)) == subset
    assert not {token for request in requests for token in request.result.tokens} <= set(SUBSET)


@pytest.fixture(scope="module")
def large_vocabulary(tiny_model):
    """A model, and its reply when the head scores every token."""
    narrow = ONE_THIN_LAYER | {"width": 128, "ffn": 64} | dict.fromkeys(["up", "down", "out"], "Q8_0")
    model = tiny_model("tiny-qwen35", vocab=2 * 62080 + 8, **({"layers": 1} if HAS_GPU else narrow))
    with load(model, batch=1, suffix_draft=0, draft_shortlist=False) as engine:
        return model, engine.generate(PROMPTS[0], **REQUEST)


@pytest.mark.parametrize(
    "placement",
    [{}, pytest.param({"draft_device": SECOND, "device_processes": "always"}, marks=pytest.mark.slow)],
    ids=["beside the model", "in a worker"],
)
def test_a_shortlist_of_a_large_vocabulary_gives_the_whole_heads_sampled_drafts(large_vocabulary, placement):
    model, whole = large_vocabulary
    with load(model, batch=1, suffix_draft=0, **placement) as engine:
        short = engine.generate(PROMPTS[0], **REQUEST)
    assert bits(short) == bits(whole) and short.drafts_accepted
    assert [each.drafts for each in short.record] == [each.drafts for each in whole.record]
    assert max(short.record[1].drafts + short.record[2].drafts) > 62080  # so not only the lowest ids
    share_scored = whole.record[1].probabilities[0] / short.record[1].probabilities[0]
    assert 0.45 < share_scored < 0.55


@pytest.mark.parametrize("other", [{"width": 512}, {"vocab": 512}, {"heads": 2}], ids=str)
def test_a_head_for_another_model_is_refused_at_load(tiny_model, other):
    head = tiny_model("tiny-qwen35", layers=1, mtp="only", **other)
    with pytest.raises(StrataError, match="another model"):
        load(tiny_model("tiny-qwen35", layers=1), mtp=head, batch_mtp=True)


def test_a_head_with_more_experts_than_a_pruned_model_shares_its_cache(tiny_model):
    pruned = tiny_model("tiny-qwen35moe", mtp="none", **ONE_THIN_LAYER, experts=8)
    head = tiny_model("tiny-qwen35moe", mtp="only", **ONE_THIN_LAYER, experts=32)
    options = {"mtp": head, "suffix_draft": 0}
    with load(pruned, **options) as engine:
        resident = engine.generate(PROMPTS[0], **REQUEST)
    with load(pruned, expert_cache=8, **options) as engine:
        cached = engine.generate(PROMPTS[0], **REQUEST)
    assert (bits(cached), drafts(cached)) == (bits(resident), drafts(resident))
    assert cached.expert_misses > 0
