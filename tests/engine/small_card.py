"""What the tests of a device that is short of memory share: a model whose experts have two sizes, and a conversation.

Each pool has its own programs for every kind of layer, so the model has only two kinds.
"""

import contextlib
import functools
from unittest import mock

import jax
import pytest

from strata_jax.engine import loading
from strata_jax.options import LoadOptions
from strata_jax.runtime.resources import Resources
from tests.engine.support import (
    HAS_GPU,
    PLAIN,
    PROMPT,
    SAMPLED,
    SHAPE,
    assert_varied,
    bits,
    caches_of,
    load,
    random_ids,
)

LAYERS, EXPERTS = 6, 32
# Of each layer's experts, and last of the draft head's. The layers with attention have the larger type.
TYPES = ["Q4_0", "Q4_0", "Q4_0", "Q8_0", "Q4_0", "Q4_0", "Q8_0"]
WIDTH, INNER = 128, 128 if HAS_GPU else 64
EXPERT_BYTES = {"Q4_0": 3 * WIDTH * INNER // 32 * 18, "Q8_0": 3 * WIDTH * INNER // 32 * 34}
COMMON = {"batch": 2, "reuse": True, "suffix_draft": 0, "invariant": False}
REPLY = SAMPLED | {"max_new_tokens": 12}


def mixed_model(tiny_model):
    """On a CPU, only its experts are quantised, and it is narrow. On a GPU the kernels need the preset's sizes."""
    sizes = {"layers": LAYERS, "experts": EXPERTS, "used": 1, "ffn": INNER, "width": WIDTH}
    sizes |= dict.fromkeys(["up", "down"], " ".join(TYPES))
    sizes |= {"out": "Q8_0"} if HAS_GPU else {"f32": True, "state": 16, "head": 64, "kv_heads": 1}
    return tiny_model("tiny-qwen35moe", **sizes)


@pytest.fixture(scope="module")
def model(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("strata_jax.placement.arithmetic._WIDEN_UP_TO", 0)
        patch.setattr("strata_jax.placement.workspace.STEP_READERS", 0)  # or on a GPU an arena would save no RAM
        yield mixed_model(tiny_model)


def plan_of(model, **given):
    options = LoadOptions.of(**SHAPE | COMMON | given)
    return loading.plan_for(loading.open_model(model, options), options)


@pytest.fixture(scope="module")
def limit(model):
    """Too little for the workspace, the snapshot, the pages and a fifth of the experts."""
    resident = plan_of(model)
    sizes = {"main experts": 0.2, "main workspace for chunks of 32": 1, "main pool: 512 tokens of K/V": 1}
    sizes["main one snapshot"] = 1
    short = sum(use.bytes * sizes.get(f"{use.role} {use.what}", 0) for use in resident.uses)
    return resident.total(resident.stages[0].device.name) - int(short)


def converse(engine):
    """Two turns, and beside the second a prompt and a text to score, whose chunks come between its steps."""
    first = engine.generate(PROMPT, **REPLY)
    second = engine.submit(PROMPT + first.tokens + random_ids(20, seed=1), **REPLY | {"max_new_tokens": 60})
    next(iter(second))
    other, score = engine.generate(random_ids(100, seed=2), **REPLY), engine.score(random_ids(70, seed=3))
    assert_varied(first)
    assert second.result.reused_tokens > len(PROMPT)
    return [*map(bits, (first, second.result, other)), score.logprobs.tolist()]


@pytest.fixture(scope="module")
def wanted(model):
    with load(model, **COMMON | PLAIN) as engine:
        return converse(engine)


def pool_of(engine):
    return caches_of(engine).pools[0].value


@contextlib.contextmanager
def directory_stays_in_place():
    """While slots give way to pages and to prompts.

    On a full card, only a step's workspace is free. An array of the state that moved there would split it.
    """
    moved = {"yield_slots": [], "keep_arrays": []}

    def addresses(pool):
        return {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(pool.value.cache)}

    def watching(name):
        real = getattr(Resources, name)

        @functools.wraps(real)
        def watched(resources, pool, *arguments):
            before = addresses(pool)
            real(resources, pool, *arguments)
            moved[name].append(len(addresses(pool) - before))

        return watched

    with mock.patch.multiple(Resources, **{name: watching(name) for name in moved}):
        yield
    assert {name: set(counts) for name, counts in moved.items()} == {"yield_slots": {0}, "keep_arrays": {0}}
