"""The lives and deaths of worker processes."""

import gc
import logging
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest

from strata_jax import Engine, StrataError
from strata_jax.decoding.state import DRAFTER
from strata_jax.model.transfer import send, zeros_on
from strata_jax.placement.devices import survey
from strata_jax.runtime import worker
from strata_jax.runtime.worker import Worker
from tests.engine.support import HAS_GPU, SAMPLED, bits, caches_of, eventually, random_ids, runner_of

OPTIONS = {"max_context": 240, "prefill": 32, "suffix_draft": 0, "device_processes": "always", "reuse": False}
REPLY = SAMPLED | {"max_new_tokens": 12}
# As in a notebook, there is no file and no `__main__` guard.
SCRIPT = """
import time
from strata_jax.placement.devices import survey
from strata_jax.runtime.worker import Worker
place = Worker(survey()[-1], 1 << 30)
print(place.ask(abs, -12), flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("tiny-qwen35", layers=1)


def process_of(engine):
    return psutil.Process(runner_of(engine).deployment.drafter.process.process.pid)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fate", "message"),
    [(signal.SIGKILL, "died of SIGKILL"), (signal.SIGSTOP, "hung: it gave no sign of life for 2 s")],
    ids=["killed", "frozen"],
)
def test_a_lost_worker_ends_the_requests_with_its_fate(model, monkeypatch, fate, message):
    assert worker.SILENCE_SECONDS == 5  # as docs/placement.md says
    with Engine.load(model, **OPTIONS) as engine:
        engine.generate([1, 2, 3], max_new_tokens=2, **SAMPLED)  # compiles, which may delay a heartbeat
        monkeypatch.setattr(worker, "SILENCE_SECONDS", 2)
        stream, process = engine.stream([1, 2, 3], max_new_tokens=200, **SAMPLED), process_of(engine)
        next(stream)
        process.send_signal(fate)
        for request in (lambda: list(stream), lambda: engine.generate([1])):
            with pytest.raises(StrataError, match=f"the worker process for .pu:0 {message}"):
                request()
        assert message in engine.stats().failure
    assert has_ended(process)


def test_the_engine_goes_on_after_work_fails_in_a_worker_and_a_dropped_engine_ends_it(model, caplog):
    with caplog.at_level(logging.INFO):
        engine = Engine.load(model, **OPTIONS)
    assert "in this process" in caplog.text.partition("drafter on")[0]
    assert "in a worker process" in caplog.text.partition("drafter on")[2]
    prompt = random_ids(20)
    wanted, process = bits(engine.generate(prompt, **REPLY)), process_of(engine)
    caches_of(engine).layers[DRAFTER].key = (0, 0)  # which the worker does not hold
    with pytest.raises(KeyError):
        engine.generate([1, 2, 3], **REPLY)
    assert bits(engine.generate(prompt, **REPLY)) == wanted
    del engine
    eventually(lambda: gc.collect() >= 0 and has_ended(process))


@pytest.mark.slow
def test_no_worker_outlives_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "12\n"
            [child] = psutil.Process(parent.pid).children()
            child.suspend()  # so that it cannot notice by itself
        finally:
            parent.kill()
    eventually(lambda: has_ended(child))


def test_a_command_that_is_stuck_counts_as_hung(monkeypatch):
    assert worker.STALL_SECONDS == 15  # as docs/placement.md says
    monkeypatch.setattr(worker, "STALL_SECONDS", 1)
    place = Worker(survey()[-1], 1 << 30)
    with pytest.raises(StrataError, match="hung: its work made no progress for 1 s"):
        place.ask(time.sleep, 600)
    place.close()


def fill_by_a_program(floats):
    zeros_on(None, jax.ShapeDtypeStruct((floats,), np.float32)).block_until_ready()


def fill_by_a_copy(floats):
    send(np.zeros(floats, np.float32), None)


@pytest.mark.skipif(not HAS_GPU, reason="only a GPU's allocator waits for memory")
@pytest.mark.parametrize("fill", [fill_by_a_program, fill_by_a_copy])
def test_a_worker_that_runs_out_of_memory_says_so_and_goes_on(fill):
    place = Worker(survey()[0], 2 << 30)
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        place.ask(fill, 1 << 30)
    assert place.ask(abs, -12) == 12
    place.close()
