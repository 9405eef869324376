"""The programs that only kernels use: whole windows, and the fused loop. Without a GPU they are interpreted."""

from unittest import mock

import jax
import pytest

from strata_jax import Engine
from strata_jax.text import Tokenizer
from tests.engine.support import SAMPLED, as_on_a_gpu, assert_varied, bits, runner_of
from tests.pallas_kernels.support import KERNEL

PROMPT, LENGTH = [1, 2, 3], 7


@pytest.fixture(scope="module")
def load(tiny_model):
    sizes = {"layers": 1, "experts": 4, "used": 2, "vocab": 320, "width": 128, "ffn": 64}
    heads = {"heads": 2, "kv_heads": 1, "k_heads": 1, "v_heads": 1}
    model = tiny_model("tiny-qwen35moe", **sizes, **heads, up="Q4_0", down="Q4_0", out="Q8_0")
    common = {"kernels": "auto" if KERNEL == "cuda" else KERNEL, "max_context": 64, "suffix_draft": 0, "reuse": False}

    return lambda **options: as_on_a_gpu(Engine.load(model, **common | options), fused=True)


@pytest.fixture(scope="module")
def stepwise(load):
    """Plain decoding in separate programs, and the addresses of what each window read and wrote."""
    with load(spec=1) as engine:
        runner_of(engine).steps.fuses = False
        stage, places = runner_of(engine).deployment.stages[0].target, []

        def noted(part, *arguments, run=stage.run):
            before = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(arguments)]
            outputs = jax.block_until_ready(run(part, *arguments))
            places.append((before, [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(outputs)]))
            return outputs

        runner_of(engine).steps.queues_ahead = False
        with mock.patch.object(stage, "run", noted):
            result = engine.generate(PROMPT, max_new_tokens=LENGTH, **SAMPLED)
    assert_varied(result)
    return result, places


def test_no_buffer_of_a_window_moves_between_rounds(stepwise):
    """One that moved would make XLA record the CUDA graph again."""
    _, places = stepwise
    assert places == [places[0]] * LENGTH


@pytest.mark.slow
def test_the_fused_loop_with_drafts_gives_the_same_bits_in_few_launches(load, stepwise):
    with load(spec=2) as engine:
        engine.generate(PROMPT, max_new_tokens=2, **SAMPLED)  # XLA runs a new program's loop from the host once
        fused = runner_of(engine).steps._fused
        with mock.patch.object(fused, "launch", wraps=fused.launch) as launch:
            result = engine.generate(PROMPT, max_new_tokens=LENGTH, **SAMPLED)
    assert bits(result) == bits(stepwise[0])
    assert result.rounds + result.drafts_accepted == LENGTH
    assert result.drafts_offered >= result.rounds - 2
    assert launch.call_count <= 3 < result.rounds


def test_the_fused_loop_stops_at_an_end_token(load, stepwise, monkeypatch):
    wanted = stepwise[0].tokens
    last = next(i for i in range(3, LENGTH) if wanted[i] not in wanted[:i])
    monkeypatch.setattr(Tokenizer, "end_ids", (wanted[last],))
    with load(spec=1) as engine:
        result = engine.generate(PROMPT, max_new_tokens=40, **SAMPLED | {"ignore_eos": False})
        position = int(runner_of(engine).memory.state.sequences.num_computed[0])
    assert (result.tokens, result.finish_reason, result.rounds) == (wanted[: last + 1], "stop", last + 1)
    assert position == len(PROMPT) + last
