"""What a step costs the host: one scan for the drafts, no read from the device, and no compilation."""

import collections
import contextlib
import dataclasses
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from strata_jax.decoding.proposers import MtpProposer
from strata_jax.options import GenerateOptions
from tests.engine.support import (
    EVERYTHING,
    GOLDEN,
    HAS_GPU,
    PLAIN,
    SAMPLED,
    as_on_a_gpu,
    load,
    random_ids,
    runner_of,
    watching_compilations,
)


@contextlib.contextmanager
def watching_reads():
    """Lists an array each time that the engine's own code gets values from a device or waits for them."""
    reads, kind = [], type(jnp.zeros(()))

    def noting(function):
        def noted(arrays, *rest):
            callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
            if not any(name.endswith("_from_callback") or name == "pure_callback_impl" for name in callers):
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
    [({}, 0), ({"draft_device": "cpu:1"}, 0), ({"expert_cache": 16}, 0), ({"draft_chain_batch": False}, 3)],
    ids=str,
)
def test_a_steps_only_wait_is_for_its_output_in_the_mailbox(flash, options, each_round):
    with load(flash, suffix_draft=0, **options) as engine:
        engine.generate([1, 2, 3], max_new_tokens=3, **SAMPLED)
        with watching_reads() as short_reads:
            short = engine.generate([1, 2, 3], max_new_tokens=3, **SAMPLED)
        with watching_reads() as reads:
            result = engine.generate([1, 2, 3], max_new_tokens=10, **SAMPLED)
    assert result.host_waits == (1 + each_round) * result.rounds
    assert result.rounds > short.rounds
    more_drafts = each_round * (result.rounds - short.rounds)
    assert len(reads) - len(short_reads) == 4 * more_drafts  # a draft's token, probability, confidence and slots
    assert result.drafts_offered


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def test_the_draft_chain_is_one_scan_over_the_whole_head(engine):
    drafter = runner_of(engine).deployment.drafter.target
    with mock.patch.object(drafter, "run", wraps=drafter.run) as run:
        result = engine.generate([1, 2, 3], max_new_tokens=5, time_drafts=True, **SAMPLED)  # not fused
    assert run.call_count == result.rounds
    part, *arguments = run.call_args.args
    assert part is MtpProposer.propose
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    traced = jax.jit(part).trace(drafter.weights, *shapes).jaxpr
    (scan,) = [each for each in traced.eqns if each.primitive.name == "scan"]
    assert scan.params["length"] == 3

    def count(jaxpr, name):
        return sum(name in each.primitive.name for each in equations(jaxpr))

    stored_kernel = "call_exported"
    work = "dot_general" if engine.plan.arithmetic.implementation == "reference" else stored_kernel
    assert count(scan.params["jaxpr"], work) == count(traced, work) > 0
    assert count(traced, "callback") == 0


def test_prompt_lengths_fall_in_a_few_buckets(engine):
    plan = dataclasses.replace(engine.plan, chunk=4096, max_context=8192, invariant=False)
    sizes = {count: plan.bucket(count) for count in range(1, 4097)}
    assert set(sizes.values()) == set(plan.buckets) == {64, 256, 1024, 4096}
    assert all(count <= size < max(4 * count, 65) for count, size in sizes.items())


def test_a_new_length_within_a_bucket_compiles_nothing():
    with load(GOLDEN / "hf-llama", max_context=200, prefill=128, invariant=False, batch=2, **PLAIN) as engine:

        def compilations(*lengths):
            with watching_compilations() as events:
                for length in lengths:
                    engine.generate(random_ids(length, length, 128), max_new_tokens=length % 5 + 2, ignore_eos=True)
            return events

        compilations(30, 31)
        assert compilations(1, 9, 23, 40) == []
        assert compilations(41) != []
        assert compilations(77, 136, 137, 190) == []


EVERY_OPTION = [
    {},
    {"temperature": 0.5, "seed": 3, "min_p": 0.1},
    {"temperature": 1, "top_k": 20},
    {"temperature": 1, "top_k": 500},
    {"temperature": 1, "top_p": 0.9},
    {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1},
    {"logprobs": 5, "stop": "zzz", "ignore_eos": True},
    {"logit_bias": {5: 3.0}},
    {"record": True},
    {"time_drafts": True},
    {"json_schema": {"type": "integer"}},
    {"drafter": lambda ids: ids[:3]},
]


@pytest.mark.parametrize("fused", [pytest.param(False, marks=pytest.mark.slow), True], ids=["staged", "fused"])
def test_after_warming_up_no_request_compiles_anything(flash, fused):
    """A CPU takes the loop of test_executors.py, which also warms up an engine that needs two."""
    placement = EVERYTHING if fused and not HAS_GPU else {"suffix_draft": 0, "reuse": True}
    covered = {name for options in EVERY_OPTION for name in options} | {"max_new_tokens"}
    assert covered == {field.name for field in dataclasses.fields(GenerateOptions)}
    with load(flash, **placement) as engine:
        if fused:
            as_on_a_gpu(engine, fused=True)
        engine.warm_up()
        with watching_compilations() as events:
            for number, options in enumerate(EVERY_OPTION):
                engine.generate(random_ids(3 + 9 * number, number), max_new_tokens=3, **options)
            assert engine.generate(random_ids(30, 3), max_new_tokens=3).reused_tokens  # from host memory
            engine.generate_batch([random_ids(length) for length in (2, 11, 47)], max_new_tokens=4, **SAMPLED)
            engine.score(random_ids(70), logprobs=2)
    assert events == []


@pytest.mark.skipif(HAS_GPU, reason="on kernels a layer stays whole")
def test_layers_of_three_kinds_share_their_sublayers_programs(engine):
    layers = runner_of(engine).deployment.stages[0].target._pieces.layers
    uses = collections.Counter(each.program.func for layer in layers for each in layer.parts)
    assert sorted(uses.values()) == [1, 1, 3, 4]  # the n-gram table, attention, DeltaNet and the experts
