"""A user's drafter that runs inside the step, and has a state of its own."""

from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import StrataError
from tests.engine.support import (
    CONTEXT,
    PLAIN,
    PROMPT,
    SAMPLED,
    as_on_a_gpu,
    bits,
    load,
    oracle,
    random_ids,
    runner_of,
    steering,
    watching_compilations,
)

REPLY = SAMPLED | {"max_new_tokens": 40}


class Recital:
    """It knows the text, but finds its place only by counting the rows that it is shown.

    It drafts only while those rows have had the right positions and tokens, so acceptance shows what it saw.
    """

    def __init__(self, text, drafts=3):
        self.text, self.drafts = np.pad(text, (0, CONTEXT - len(text))).astype(np.int32), drafts

    def start(self):
        return {"read": 0, "in_order": True}

    def propose(self, state, seen):
        text, read = jnp.asarray(self.text), state["read"] + seen.num_rows
        following = jnp.where(jnp.arange(8) < seen.num_rows, text[seen.start + 1 + jnp.arange(8)], 0)
        history = jnp.where(jnp.arange(CONTEXT) <= read, text, -1)
        in_order = state["in_order"] & (seen.start == state["read"]) & (seen.length == read + 1)
        in_order &= (seen.next_tokens == following).all() & (seen.history[:CONTEXT] == history).all()
        drafts = text[read + 1 + jnp.arange(self.drafts)]
        return jnp.where(in_order, drafts, -1), {"read": read, "in_order": in_order}


class Proposing:
    def __init__(self, propose, start=lambda: None):
        self.propose, self.start = propose, start


def test_it_sees_each_position_once_and_changes_no_token(engine, reply):
    result = engine.generate(PROMPT, drafter=Recital(PROMPT + reply.tokens), **REPLY)
    assert bits(result) == bits(reply)
    assert (result.drafts_accepted, result.acceptance, result.host_waits) == (29, 1, result.rounds)

    wrong_at_20 = PROMPT + reply.tokens[:20] + [0] * 20
    with watching_compilations() as events:
        misled = engine.generate(PROMPT, drafter=Recital(wrong_at_20), **REPLY)
    assert bits(misled) == bits(reply) and misled.drafts_accepted == 15
    assert len(events) == 1  # only its own lowering, by which it is recognised: its arrays are data


def test_it_sees_the_models_states_and_can_sample_as_the_model_does(engine, reply):
    """It drafts the token that it samples from given logits, if the state is the one that the engine captured."""
    text = PROMPT + reply.tokens
    last = f"layers.{engine.config.layers - 1}.residual"
    states = jnp.asarray(engine.score(text, capture=[last]).captured[last])
    logits = jnp.asarray(engine.logits(text))

    def propose(_, seen):
        row = seen.num_rows - 1
        is_right = jnp.allclose(seen.hidden[row], states[seen.start + row], atol=1e-3)
        drafts = jnp.stack([seen.sample(logits[seen.length - 1 + draft], draft) for draft in range(2)])
        return jnp.where(is_right, drafts, -1), None

    result = engine.generate(PROMPT, drafter=Proposing(propose), time_drafts=True, **REPLY)
    assert bits(result) == bits(reply)
    assert (result.drafts_accepted, result.acceptance) == (26, 1) and result.draft_seconds > 0


def test_each_request_of_a_batch_has_its_own_state(engine, reply):
    other = random_ids(11, seed=5)
    alone = engine.generate(other, **REPLY)
    undrafted = engine.submit(other, **REPLY)
    results = engine.generate_batch([other, PROMPT, PROMPT], drafter=Recital(PROMPT + reply.tokens), **REPLY)
    assert list(map(bits, [undrafted.result, *results])) == list(map(bits, [alone, alone, reply, reply]))
    assert [each.drafts_accepted for each in results] == [0, 29, 29]


@pytest.mark.slow
def test_in_the_fused_loop_it_runs_beside_a_hook_with_no_launch_for_each_step(tiny_model):
    with load(tiny_model("tiny-qwen3moe", f32=True, layers=2), **PLAIN) as fusing:
        runner_of(fusing).steps.fuses = False
        hooked = REPLY | {"hooks": steering(fusing)}
        plain, wanted = fusing.generate(PROMPT, **REPLY), fusing.generate(PROMPT, **hooked)
        hooked["drafter"] = Recital(PROMPT + wanted.tokens)
        as_on_a_gpu(fusing, fused=True)
        fusing.generate(PROMPT, **hooked | {"max_new_tokens": 2})  # compiles
        fused = runner_of(fusing).steps._fused
        with mock.patch.object(fused, "launch", wraps=fused.launch) as launch:
            result = fusing.generate(PROMPT, **hooked)
    assert result.tokens == wanted.tokens != plain.tokens
    chex.assert_trees_all_close(np.float32(result.logprobs), np.float32(wanted.logprobs), atol=1e-4, rtol=0)
    assert result.drafts_accepted == 29 and 1 <= launch.call_count <= 3 < result.rounds


def test_with_a_spec_of_1_a_python_drafter_still_drafts(flash, reply):
    with load(flash, **PLAIN) as engine:
        result = engine.generate(PROMPT, drafter=oracle(PROMPT, reply.tokens), **REPLY)
    assert bits(result) == bits(reply) and result.rounds == 6  # 1 token, and then 8 a round


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        (Proposing(lambda state, seen: seen.next_tokens[:3]), "its drafts and its next state"),
        (Proposing(lambda state, seen: (seen.next_tokens, state)), r"up to 7 token ids, not int32\[8\]"),
        (Proposing(lambda state, seen: (jnp.zeros(2), state)), r"not float32\[2\]"),
        (Proposing(lambda state, seen: ([1], jnp.zeros(2)), lambda: 0.0), r"began as float32\[\], and became"),
        (Proposing(lambda state, seen: ([int(seen.start)], state)), "failed when JAX traced it: Concretization"),
        (Proposing(lambda state, seen: ([1], jax.debug.print("{}", seen.start))), "cannot print"),
        (Proposing(None, lambda: "text"), "must return a pytree of arrays"),
        (Recital, "an object with start and propose"),
    ],
)
def test_a_faulty_drafter_is_refused_at_once(engine, drafter, message):
    with pytest.raises(StrataError, match=message):
        engine.submit(PROMPT, drafter=drafter)
