"""The full-size models' programs lower for CUDA, on a machine without a GPU. Four layers have every kind.

Each kernel launch costs a step time, so the counts here are exact: a rise needs a reason, and a fall a new count.
"""

import re

import jax
import numpy as np
import pytest

from pallas_kernels.attention import with_own_pages
from pallas_kernels.expert_cache import PoolLayout, SizeClass
from pallas_kernels.rows import Rows
from strata_jax.model import Decoder, DraftHead, Source, StateShape
from strata_jax.model.weights import Pending, raw_rows
from strata_jax.placement.arithmetic import choose_arithmetic
from strata_jax.placement.expert_policies import POLICIES
from tests.model.support import through_layers
from tests.pallas_kernels.support import empty_pool
from tests.placement.rigs import gpu

SHAPE = StateShape(slots=2, capacity=4352, kv="bf16")


def array(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def launches(function, *arguments):
    shapes = jax.tree.map(lambda x: array(*x.shape, dtype=x.dtype) if isinstance(x, Pending) else x, arguments)
    text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    bodies = dict(re.findall(r"^  func\.func \w+ @(\S+?)\((.*?)^  }", text, re.DOTALL | re.MULTILINE))

    def within(name):
        """A function's kernels count at each call of it. A loop's body counts once."""
        called = re.findall(r"[ .]call @(\S+?)\(", bodies[name])
        return bodies[name].count("custom_call @mosaic_gpu") + sum(map(within, called))

    return within("main")


def rows_of(size, spans):
    return Rows.of(size, *spans, chunk=size > 64)


@pytest.mark.parametrize(
    ("preset", "size", "cached", "expected"), [("flash-next", 8, True, 72), ("35b", 4096, False, 71)]
)
@pytest.mark.slow
def test_the_decoder(hollow_model, preset, size, cached, expected):
    model = hollow_model(preset, layers=4)
    config, experts = model.config, model.config.moe.experts
    table = raw_rows(model.tensors["per_layer_token_embd"], False) if config.ngram else None
    decoder = Decoder(config, Source(model.tensors, "cuda"), cached=cached, table=table)
    layout = PoolLayout((SizeClass(decoder.layers[0].ffn.experts.data.shape[1], kept=100),))
    pool = jax.eval_shape(lambda: empty_pool(layout, 4, experts, POLICIES["ema"])) if cached else None

    def run(decoder, recent, spans, states, cache):
        residual, step = decoder.embedding(recent, rows_of(size, spans))
        residual, states, cache = through_layers(decoder, residual, states, cache, step)
        return decoder.head(residual, with_logits=size == 8), states, cache

    states, recent = (
        jax.eval_shape(lambda: with_own_pages(decoder.empty_state(SHAPE))),
        array(size, 3 if config.ngram else 1),
    )
    assert launches(run, decoder, recent, array(4, 2), states, pool) == expected


@pytest.mark.slow
def test_the_draft_head(hollow_model):
    model = hollow_model("flash-next", layers=4)
    head = DraftHead(model.config, model.draft, Source(model.draft.tensors, "cuda"))
    state, hidden = (
        jax.eval_shape(lambda: with_own_pages(head.layer.empty_state(SHAPE))),
        array(8, 4, 2560, dtype=np.float32),
    )

    def run(head, hidden, tokens, state, spans):
        return head(hidden, tokens, state, rows_of(8, spans))

    assert launches(run, head, hidden, array(8), state, array(4, 2)) == 25


@pytest.mark.parametrize(("preset", "expected"), [("30b", 46), ("next-80b", 40), ("qwen4", 53)])
@pytest.mark.slow
def test_the_kernels_take_the_other_architectures(hollow_model, preset, expected):
    model = hollow_model(preset, layers=4)
    decoder = Decoder(model.config, Source(model.tensors, "cuda"))

    def run(decoder, recent, spans, states):
        residual, step = decoder.embedding(recent, rows_of(8, spans))
        return decoder.head(through_layers(decoder, residual, states, None, step)[0])

    assert (
        launches(
            run, decoder, array(8, 1), array(4, 2), jax.eval_shape(lambda: with_own_pages(decoder.empty_state(SHAPE)))
        )
        == expected
    )
    with_kernels = choose_arithmetic(model.config, model.tensors, gpu(0, 24), "auto")
    assert with_kernels.implementation == "cuda"
