"""Three CPU devices, a compilation cache that outlasts the run, and tiny models with random weights."""

import functools
import gc
import os
from pathlib import Path

import pytest

from tests import hub, program_cache
from tests.children import sitecustomize  # which holds for this process too

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(sitecustomize.__file__).parent)])
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes may share one GPU
# The count is part of a program's key, so child processes get it too, and find what the tests have compiled.
os.environ["JAX_NUM_CPU_DEVICES"] = "3"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # programs compile sooner without their source lines
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # workers and child processes inherit it
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(program_cache.prepare())
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # XLA's idle threads spin, so each worker keeps to cores of its own.
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

import jax
from jax.experimental.compilation_cache import compilation_cache

from strata_jax.checkpoint import open_checkpoint
from strata_jax.compilation_cache import drop_damaged_entries
from strata_jax.runners.synth_gguf import generate
from tests import compiler_effort, file_groups
from tests.compiler_effort import Effort

program_cache.share_between_cpu_devices()
drop_damaged_entries(os.environ["JAX_COMPILATION_CACHE_DIR"])  # an interrupted run may have left one

# Each loaded program maps memory of its own. At Linux's limit of 65,530 mappings, LLVM "cannot allocate memory".
# Programs are dropped only between files, so that must leave room for all of one file's: about 10,000.
MAPPINGS, MOST_MAPPINGS = Path("/proc/self/maps"), 40_000
CACHE_SETTINGS = [
    "jax_compilation_cache_dir",
    "jax_enable_compilation_cache",
    "jax_persistent_cache_min_compile_time_secs",
]


def pytest_collection_modifyitems(items):
    """Within a file, the tests of one compiler effort follow in a row, as a worker forgets its programs at a change."""
    items.sort(key=lambda item: (file_groups.rank(item.nodeid), compiler_effort.of(item) is Effort.LEAST))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return file_groups.GroupScheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(tryfirst=True)  # before a fixture tries to download
def pytest_runtest_setup(item):
    for marker in item.iter_markers("hub"):
        hub.require(*marker.args, **marker.kwargs)
    compiler_effort.use(compiler_effort.of(item))


@pytest.fixture(scope="module", autouse=True)
def leave_room_for_programs():
    if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.unfreeze()


@pytest.fixture(autouse=True)
def spare_the_collector():
    """JAX's caches grow to millions of objects, which every full collection would walk, as closing an engine does."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def keep_the_compilation_cache():
    """Its settings are the process's. After a test that turns it off or moves it, the others would compile all anew."""
    before = {name: getattr(jax.config, name) for name in CACHE_SETTINGS}
    yield
    changed = {name: value for name, value in before.items() if getattr(jax.config, name) != value}
    for name, value in changed.items():
        jax.config.update(name, value)
    if changed:
        compilation_cache.reset_cache()  # JAX reads them once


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
