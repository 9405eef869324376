"""The threads that run drafters and grammars. Unlike ThreadPoolExecutor's, one that hangs lets Python exit."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

_IDLE_SECONDS = 5  # after which a thread ends
_SECONDS_TO_END = 2  # that jobs have when Python exits

_UNFINISHED: set[futures.Future[Any]] = set()  # of every engine, closed ones too


def await_running_jobs() -> None:
    futures.wait(_UNFINISHED.copy(), _SECONDS_TO_END)


class HostThreads(futures.Executor):
    """Each job starts at once, as a cancelled request's drafter may still be holding a thread."""

    def __init__(self, initializer: Callable[[], None]) -> None:
        self._initializer = initializer
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)  # threads that no job has claimed

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        _UNFINISHED.add(future)
        future.add_done_callback(_UNFINISHED.discard)
        self._jobs.put(functools.partial(_run, future, functools.partial(function, *args, **kwargs)))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="strata-jax host", daemon=True).start()
        return future

    def _work(self) -> None:
        self._initializer()
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
                self._idle.release()
            except queue.Empty:
                if self._idle.acquire(blocking=False):  # or else a job has just claimed this thread
                    return


def _run[T](future: futures.Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
