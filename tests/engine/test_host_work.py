"""What a round costs the host: one scan for the drafts, one read, and no compilation."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from strata_jax import Engine
from strata_jax.engine.reading import bucket
from tests.engine.support import GOLDEN, SAMPLED, load, random_ids


@contextlib.contextmanager
def watching_reads():
    """Lists an array each time that Python gets values from a device or waits for them."""
    reads, kind = [], type(jnp.zeros(()))

    def noting(function):
        def noted(arrays, *rest):
            reads.extend(jax.tree.leaves(arrays)[:1])
            return function(arrays, *rest)

        return noted

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(kind, "_value", property(noting(kind._value.fget))))
        for owner, name in ((kind, "__buffer__"), (kind, "block_until_ready"), (jax, "block_until_ready")):
            stack.enter_context(mock.patch.object(owner, name, noting(getattr(owner, name))))
        yield reads


@pytest.mark.parametrize("read", [np.asarray, jax.device_get, int, lambda x: x.tolist(), lambda x: x.item()])
def test_the_watch_sees_each_kind_of_read(read):
    array = jnp.ones((), jnp.int32)
    with watching_reads() as reads:
        read(array)
    assert reads


@pytest.mark.parametrize(
    ("options", "each_round"),
    [({}, 1), ({"draft_device": "cpu:1"}, 1), ({"expert_cache": 16}, 1), ({"draft_chain_batch": False}, 4)],
    ids=str,
)
def test_reads_from_the_device(flash, options, each_round):
    if "draft_device" in options and jax.default_backend() != "cpu":
        pytest.skip("between a GPU and a CPU, the host reads the hand-off")
    with load(flash, suffix_draft=0, **options) as engine:
        engine._scheduler.bursts = engine._scheduler.looks_ahead = False  # they only lower the count, on a GPU
        engine.generate([1, 2, 3], max_new_tokens=3, **SAMPLED)
        with watching_reads() as reads:
            result = engine.generate([1, 2, 3], max_new_tokens=16, **SAMPLED)
    assert len(reads) == result.host_waits == each_round * result.rounds
    assert result.drafts_offered


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def test_the_draft_chain_is_one_scan_over_the_whole_head(engine):
    chain = engine._scheduler.pipeline.drafter._chain
    with mock.patch.object(chain, "_run", wraps=chain._run) as run:
        result = engine.generate([1, 2, 3], max_new_tokens=5, time_drafts=True, **SAMPLED)  # not as a burst
    assert run.call_count == result.rounds
    (_, *arguments), options = run.call_args
    traced = chain._traced.trace(
        *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments), **options
    ).jaxpr
    (scan,) = [each for each in traced.eqns if each.primitive.name == "scan"]
    assert scan.params["length"] == 3

    def count(jaxpr, name):
        return sum(name in each.primitive.name for each in equations(jaxpr))

    work = "dot_general" if engine.plan.arithmetic.implementation == "reference" else "mpmd_map"
    assert count(scan.params["jaxpr"], work) == count(traced, work) > 0
    assert count(traced, "callback") == 0


@contextlib.contextmanager
def watching_compilations():
    events = []

    def note(event, _, **details):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_prompt_lengths_fall_in_a_few_buckets():
    sizes = {count: bucket(count, 4096) for count in range(1, 4097)}
    assert set(sizes.values()) == {64, 256, 1024, 4096}
    assert all(count <= size < max(4 * count, 65) for count, size in sizes.items())


def test_a_new_length_within_a_bucket_compiles_nothing():
    with Engine.load(GOLDEN / "hf-llama", max_context=200, prefill=128, spec=1, suffix_draft=0) as engine:

        def compilations(*lengths):
            with watching_compilations() as events:
                for length in lengths:
                    engine.generate(random_ids(length, length, 128), max_new_tokens=length % 5 + 2, ignore_eos=True)
            return events

        compilations(30, 31)
        assert compilations(1, 9, 23, 40) == []
        assert compilations(41) != []
        assert compilations(77, 136, 137, 190) == []


def test_drafts_new_seeds_and_other_slots_compile_nothing(engine):
    engine.generate_batch([random_ids(20), [1]], max_new_tokens=6, **SAMPLED)
    engine.generate(random_ids(20), max_new_tokens=6, **SAMPLED)
    with watching_compilations() as events:
        engine.generate(random_ids(90), max_new_tokens=9, ignore_eos=True, temperature=0.5, seed=3)
        engine.generate_batch([random_ids(length) for length in (2, 11, 47)], max_new_tokens=4, **SAMPLED)
    assert events == []
