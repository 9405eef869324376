"""The thread that takes the scheduler's work to the runner, and how other threads wait for it.

Ctrl-C reaches only the thread that waits, so it ends that thread's own requests and no others.
"""

import atexit
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from strata_jax.conversations.disk import Disk
from strata_jax.conversations.entries import Store
from strata_jax.engine import host_threads
from strata_jax.engine.request import Request
from strata_jax.engine.scheduler import Limits, Scheduler
from strata_jax.errors import StrataError
from strata_jax.runtime.runner import Runner
from strata_jax.runtime.work import Work

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.05  # after which the thread frees the device and ends, so that a dropped engine can be collected

_OPEN: weakref.WeakSet["EngineLoop"] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside XLA while Python shuts down would crash the process."""
    for loop in list(_OPEN):
        loop.stop()
    host_threads.await_running_jobs()


class EngineLoop:
    def __init__(self, make_runner: Callable[[Executor], Runner], limits: Limits, store: Store | None) -> None:
        self._ours = threading.local()  # has the attribute `inside` on the threads that run users' functions
        threads = host_threads.HostThreads(functools.partial(setattr, self._ours, "inside", True))
        self.runner = make_runner(threads)
        self._disk = store and Disk(store, self.runner.memory.layout(), limits.cache.page_size, threads)
        self.scheduler = Scheduler(limits, self._disk)
        self._changed = threading.Condition()
        self._awaited: list[Callable[[], object]] = []
        self._thread: threading.Thread | None = None
        self._stopped = False
        _OPEN.add(self)

    def _has_work(self) -> bool:
        if any(not satisfied() for satisfied in self._awaited):
            return bool(self.scheduler.requests)
        return any(self._stopped or not request.lazy for request in self.scheduler.requests)

    def _is_saving(self) -> bool:
        return self._disk is not None and self._disk.saver.busy

    def _wake(self) -> None:
        if self._thread is None and self._has_work():
            self._thread = threading.Thread(target=self._run, name="strata-jax engine", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _do(self, work: Work) -> None:
        self.runner.submit(work)
        self.scheduler.record(work, self.runner.result())
        self.scheduler.wait_for_disk(work)

    def _run(self) -> None:
        self._ours.inside = True
        idle = False
        while True:
            with self._changed:
                if self._awaited and any(satisfied() for satisfied in self._awaited):
                    self._changed.notify_all()
                if idle and not self._has_work() and not self._is_saving():
                    self._thread = None
                    self._changed.notify_all()
                    return
                self._changed.wait_for(lambda: self._stopped or self._has_work() or self._is_saving(), _IDLE_SECONDS)
                idle = not self._has_work()
            try:
                if not idle:
                    self._do(self.scheduler.schedule())
                if idle or not self.scheduler.active:
                    self._do(self.scheduler.housekeeping())
            except BaseException as error:
                logger.exception("the scheduler failed")
                self.scheduler.abandon(self.scheduler.requests, error)

    def submit(self, requests: Sequence[Request]) -> None:
        if self._disk:
            self._disk.refresh()  # here, so that the steps never wait for a listing
        with self._changed:
            if self._stopped:
                raise StrataError("this engine is closed")
            if failure := self.runner.failure:
                raise StrataError(*failure.args)
            for request in requests:
                self.scheduler.submit(request)
            self._wake()

    def refuse_reentry(self) -> None:
        if hasattr(self._ours, "inside"):
            raise StrataError("a drafter or a listener cannot use the engine that is calling it")

    def wait(self, satisfied: Callable[[], object]) -> None:
        """Until a condition on some requests holds. Meanwhile lazy requests run too."""
        if satisfied():
            return
        self.refuse_reentry()
        with self._changed:
            self._awaited.append(satisfied)
            try:
                self._wake()
                self._changed.wait_for(satisfied)
            finally:
                self._awaited.remove(satisfied)

    def stop(self) -> None:
        """Cancel every request, refuse new ones, and wait for the thread to save conversations and end."""
        self.refuse_reentry()
        with self._changed:
            self._stopped = True
            for request in self.scheduler.requests:
                request.cancelled = True
            self._wake()
            self._changed.wait_for(lambda: self._thread is None)
