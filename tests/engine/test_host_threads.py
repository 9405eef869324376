import subprocess
import sys
import threading

import pytest

from strata_jax.engine import host_threads
from tests.engine.support import eventually


def test_a_job_that_hangs_holds_up_no_other_and_errors_come_back(monkeypatch):
    monkeypatch.setattr(host_threads, "_IDLE_SECONDS", 0.05)
    threads, release = host_threads.HostThreads(lambda: None), threading.Event()
    hung = [threads.submit(release.wait) for _ in range(3)]
    worker = threads.submit(threading.current_thread).result(60)
    with pytest.raises(SystemExit):
        threads.submit(sys.exit).result(60)
    release.set()
    assert all(each.result(60) for each in hung)
    eventually(lambda: not worker.is_alive())
    assert threads.submit(int, "7").result(60) == 7


def test_a_job_that_hangs_lets_python_exit():
    script = """
import threading
from strata_jax.engine import host_threads
host_threads._SECONDS_TO_END = 0.1
host_threads.HostThreads(lambda: None).submit(threading.Event().wait)
host_threads.await_running_jobs()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
