"""Members of `Engine` and `Result` that docs/python.md gives, and that no other test reads."""

import collections

import jax
import numpy as np
import pytest

from strata_jax.runners import traces
from tests.engine.support import GREEDY, PROMPT, SAMPLED, oracle


@pytest.mark.parametrize("ids", [(1, 2, 3), range(1, 4), np.array([1, 2, 3])], ids=lambda ids: type(ids).__name__)
def test_ids_may_be_any_sequence(engine, ids):
    assert engine.encode(ids) == engine.encode(jax.numpy.array(ids)) == [1, 2, 3]


def test_the_counts_of_drafts_agree(engine, reply):
    always_right = oracle(PROMPT, reply.tokens)

    def one_right(history):
        return [(token + place) % 1000 for place, token in enumerate(always_right(history)[:2])]

    result = engine.generate(PROMPT, max_new_tokens=12, drafter=one_right, **SAMPLED)
    assert result.drafts_offered == sum(result.offered_by_position)
    assert result.drafts_accepted == sum(result.accepted_by_position) == result.accepted_by_position[0]
    assert 0 < result.acceptance == result.drafts_accepted / result.drafts_offered < 1
    assert "12 tokens" in result.summary()


def test_a_trace_has_the_hosts_spans(engine, tmp_path):
    with engine.profile(tmp_path):
        result = engine.generate(PROMPT, max_new_tokens=12, **GREEDY)
    assert list(tmp_path.glob("**/perfetto_trace.json.gz"))

    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.glob("**/*.xplane.pb"))))
    lines = profile.find_plane_with_name("/host:CPU").lines
    spans = collections.Counter(event.name for line in lines for event in line.events)
    assert spans["verify"] >= result.rounds > 1
    assert [name for name in ("read_prompt", "commit", "draft_chain") if not spans[name]] == []
    assert bool(traces.device_events(tmp_path)) == (jax.default_backend() == "gpu")


def test_a_listener_may_take_a_trace(engine, tmp_path):
    def trace_once(_):
        if not any(tmp_path.iterdir()):
            with engine.profile(tmp_path):
                pass

    assert engine.submit(PROMPT, on_event=trace_once, max_new_tokens=2, **GREEDY).result.tokens
    assert list(tmp_path.glob("**/*.xplane.pb"))
