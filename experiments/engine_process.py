"""An engine in a new process, for experiments in which a start counts, or that compare two sets of options."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self

from strata_jax import Engine
from strata_jax.runners import runner

_ENGINES: list[Engine] = []  # in that process: its one engine, once it has loaded


def _start(model: str, load: runner.Load) -> None:
    _ENGINES.append(Engine.load(model, **load))
    _ENGINES[0].warm_up(time_drafts=False)


def _use[T](use: Callable[..., T], *arguments: Any) -> T:
    return use(_ENGINES[0], *arguments)


def _close() -> None:
    while _ENGINES:
        _ENGINES.pop().close()


class EngineProcess:
    """It loads and warms up in the background."""

    def __init__(self, model: str, load: runner.Load) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._process.submit(_start, model, load)

    def wait_until_ready(self) -> None:
        self._started.result()

    def ask[T](self, use: Callable[..., T], *arguments: Any) -> T:
        """`use(engine, *arguments)`, in that process."""
        self.wait_until_ready()
        return self._process.submit(_use, use, *arguments).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.submit(_close).result()


def after_a_start[T](model: str, load: runner.Load, use: Callable[..., T], *arguments: Any) -> T:
    with EngineProcess(model, load) as process:
        return process.ask(use, *arguments)
