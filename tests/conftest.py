"""Three CPU devices, a compilation cache that lasts for one run, and tiny models with random weights."""

import atexit
import functools
import os
import shutil
import tempfile

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes may share one GPU
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # workers and child processes inherit it
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="strata-jax-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

import jax

from strata_jax.checkpoint import open_checkpoint
from strata_jax.runners.synth_gguf import generate

jax.config.update("jax_num_cpu_devices", 3)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(preset, f32=, mtp=, seed=, **sizes and types): the path of a shared file. Do not edit it."""

    @functools.cache
    def make(preset, *, f32=False, mtp="inside", seed=0, **overrides):
        path = tmp_path_factory.mktemp("model") / f"{preset}.gguf"
        return generate(preset, path, seed=seed, mtp=mtp, f32=f32, overrides=overrides)

    return make


@pytest.fixture(scope="session")
def hollow_model(tmp_path_factory):
    """hollow_model(preset, **sizes and types): a checkpoint with real headers over a hole, which takes no disk."""

    @functools.cache
    def make(preset, **overrides):
        path = tmp_path_factory.mktemp("hollow") / "m.gguf"
        return open_checkpoint(generate(preset, path, overrides=overrides, hollow=True))

    return make
