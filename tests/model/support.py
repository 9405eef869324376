"""What the tests of the Flax model share."""

import functools
import json
import shutil

import chex
import jax
import numpy as np
import optax

from strata_jax.model.decoder import run_layer
from tests.checkpoint.files import GOLDEN

FLOAT32 = {"kv": "f32", "kernels": "reference", "main_device": "cpu:0", "max_context": 96, "prefill": 48}
FLOAT32 |= {"batch": 2, "spec": 4, "suffix_draft": 0, "reuse": False}

# These programs are tiny and run once, so their time is all the compiler's.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def logits_of(model, ids, **options):
    """Not under `jit`: a plain call has a program for each kind of layer, which other models and tests share."""
    return np.asarray(model(ids, **options))


def through_layers(decoder, residual, states, pool, step):
    """The engine's path between the embedding and the head. Returns the residual, the states and the pool."""
    updated = []
    for layer, state in zip(decoder.layers, states, strict=True):
        output = jax.jit(run_layer)(layer, residual, state, pool, step)
        residual, pool = output.residual, output.pool
        updated.append(output.state)
    return residual, updated, pool


def golden(name):
    return np.load(GOLDEN / f"{name}.npz")


def noise(height, width):
    """A picture, as the goldens' script makes it."""
    return np.random.RandomState(height + width).randint(0, 256, (height, width, 3), np.uint8)


def pictures_of(wanted):
    return [noise(32 * rows, 32 * columns) for rows, columns in wanted["grids"].tolist()]


def variant(name, folder):
    """A golden, and the folder that it was computed from."""
    wanted = golden(f"hf-{name}")
    shutil.copytree(GOLDEN / f"hf-{wanted['base']}", folder, dirs_exist_ok=True)
    settings = json.loads((folder / "config.json").read_text()) | json.loads(str(wanted["changes"]))
    (folder / "config.json").write_text(json.dumps(settings))
    return wanted, folder


def assert_close(logits, wanted):
    chex.assert_trees_all_close(logits, wanted, atol=1e-4, rtol=0)


def next_token_loss(logits, ids):
    return optax.softmax_cross_entropy_with_integer_labels(logits[..., :-1, :], ids[..., 1:]).mean()
