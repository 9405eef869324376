"""The examples of docs/python.md and docs/kernels.md, and the calls that the notebooks make."""

import collections

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments import cache_policies, synth_gguf, traces
from pallas_kernels import simt
from pallas_kernels.matmul import matmul
from pallas_kernels.rows import Rows
from pallas_kernels.weights import FORMATS, Matrix
from strata_jax import Engine
from strata_jax.checkpoint import open_checkpoint
from strata_jax.model import Decoder, Loader, Source, StateShape
from strata_jax.placement.devices import start_runtime, survey
from tests.released.models import LOAD, PROMPT

TWELVE = {"max_new_tokens": 12, "ignore_eos": True}


def test_the_modules_by_themselves(model, engine):
    checkpoint = open_checkpoint(model)
    decoder = Loader().load(Decoder(checkpoint.config, Source(checkpoint.tensors)), jax.devices()[0])
    states = decoder.empty_state(StateShape(slots=1, capacity=256, kv="f32"))

    @jax.jit  # one compilation, where the plain calls would make one for each operation
    def read(decoder, states):
        zero = jnp.zeros(1, jnp.int32)
        rows = Rows.of(8, first=zero, count=zero + 8, start=zero, settled=zero, chunk=True)
        residual, step = decoder.embedding(jnp.arange(100, 108)[:, None], rows)
        residual, states, _, _ = decoder(residual, states, None, step)
        _hidden, logits = decoder.head(residual)
        return logits

    np.testing.assert_allclose(read(decoder, states), engine.logits(range(100, 108)), atol=1e-3)


def test_a_kernel_for_one_thread():
    def body(memory):
        thread = simt.thread_index()
        total = simt.lane_reduce(simt.load_one(memory.x, thread))
        simt.store(memory.sums, thread >> 5, values=[total], mask=thread & 31 == 0)

    sums, x = jax.ShapeDtypeStruct((4,), np.float32), np.arange(128, dtype=np.float32)
    launched = simt.launch(body, "sum", "interpret", blocks=1, threads=128, inputs={"x": x}, outputs={"sums": sums})
    np.testing.assert_allclose(launched.sums, x.reshape(4, 32).sum(1))


def test_a_product_against_its_reference():
    start_runtime(cpu_devices=None)
    kernel = "cuda" if survey()[0].kernels else "interpret"
    rng, rows, columns = np.random.default_rng(0), 32, 512
    blocks = synth_gguf.random_blocks(rng, "Q4_K", rows * columns // FORMATS["Q4_K"].block, rms=columns**-0.5)
    matrix = Matrix.from_blocks(blocks.reshape(rows, -1), "Q4_K")
    assert "Q4_K" in str(matrix.layout)
    assert matrix.data.nbytes <= 1.15 * blocks.nbytes

    x = rng.standard_normal((8, columns)).astype(np.float16)
    exact = x.astype(np.float64) @ gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_K).reshape(rows, columns).T
    product = jax.jit(matmul, static_argnames="implementation")
    for implementation in ("reference", kernel):
        error = np.asarray(product(x, matrix, implementation=implementation)[0]) - exact
        assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(exact)


def test_drafters_of_ones_own(engine, greedy):
    answer = engine.encode(PROMPT) + greedy.tokens
    plain = engine.generate(PROMPT, drafter=lambda ids: [], **TWELVE)
    perfect = engine.generate(PROMPT, drafter=lambda ids: answer[len(ids) :], record=True, **TWELVE)
    for result in (plain, perfect):
        assert result.tokens == greedy.tokens
        assert result.logprobs == pytest.approx(greedy.logprobs, abs=1e-4)
    assert (plain.rounds, plain.drafts_offered) == (12, 0)
    assert perfect.rounds < plain.rounds
    assert perfect.acceptance == 1
    assert sum(each.accepted for each in perfect.record) == perfect.drafts_accepted == sum(perfect.from_draft)


def test_a_notebook_shows_results_and_plans_as_html(engine, greedy):
    formatters = pytest.importorskip("IPython.core.formatters")
    answer = PROMPT + greedy.tokens
    drafted = engine.generate(PROMPT, drafter=lambda ids: answer[len(ids) :], **TWELVE)
    assert "<mark" in formatters.HTMLFormatter()(drafted)
    assert "<table" in formatters.HTMLFormatter()(engine.plan)


def test_a_trace_has_the_hosts_spans(engine, tmp_path):
    assert engine.generate(range(40), time_drafts=True, **TWELVE).draft_seconds > 0
    with engine.profile(tmp_path):
        result = engine.generate(range(40), **TWELVE)
    assert list(tmp_path.glob("**/perfetto_trace.json.gz"))

    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.glob("**/*.xplane.pb"))))
    lines = profile.find_plane_with_name("/host:CPU").lines
    spans = collections.Counter(event.name for line in lines for event in line.events)
    assert spans["verify"] >= result.rounds > 1
    assert [name for name in ("read_prompt", "commit", "draft_chain") if not spans[name]] == []
    assert bool(traces.device_events(tmp_path)) == (jax.default_backend() == "gpu")


@pytest.mark.parametrize("placement", [{"draft_device": "cpu:1"}, {"layer_split": 1, "split_device": 0}])
def test_a_placement_changes_no_token(model, greedy, placement):
    with Engine.load(model, **LOAD, **placement, reuse=False) as engine:
        result = engine.generate(PROMPT, **TWELVE)
    assert result.tokens == greedy.tokens
    assert result.logprobs == pytest.approx(greedy.logprobs, abs=1e-4)


def test_replaying_a_record_gives_the_caches_hits(model):
    with Engine.load(model, **LOAD, reuse=False) as engine:
        cached = engine.generate(PROMPT, record=True, **TWELVE)
    requests = cache_policies.requests_of([cached])
    assert sum(cache_policies.least_recently_used(requests, cached.expert_slots)) == cached.expert_hits > 0
    assert sum(cache_policies.optimum(requests, cached.expert_slots)) >= cached.expert_hits
    assert cached.expert_hits + cached.expert_misses == sum(map(len, requests))
