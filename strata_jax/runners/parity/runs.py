"""One variant's runs, and the child process that keeps its crash from ending the experiment."""

import contextlib
import faulthandler
import hashlib
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from strata_jax import Engine, Result, StrataError
from strata_jax.options import GenerateOptions
from strata_jax.runners.runner import Load, make_folder
from strata_jax.runners.texts import prompt_of_length


@dataclass(frozen=True)
class Workload:
    model: str
    load: Load
    prompt_tokens: int
    max_new: int
    temperature: float
    seed: int
    repeats: int

    def __post_init__(self) -> None:
        GenerateOptions.of(**self.request)

    @property
    def request(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_new, "temperature": self.temperature, "seed": self.seed, "ignore_eos": True}

    def __str__(self) -> str:
        return (
            f"{self.prompt_tokens} prompt tokens, {self.max_new} new ones at temperature {self.temperature:g} with "
            f"seed {self.seed}, {self.repeats} repeats. Load flags: {spell(self.load)}."
        )


@dataclass(frozen=True)
class Variant:
    name: str
    load: Load  # over the workload's
    baseline: str = "plain"  # the variant whose stream this one must equal
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Runs:
    variant: Variant
    results: list[Result]  # the first includes compiling
    timed: Result | None = None  # one more, with the waits that measure drafting
    crash: str | None = None

    @property
    def streams(self) -> list[Result]:
        return [*self.results, *([self.timed] if self.timed else [])]


def spell(load: Load) -> str:
    """Keywords as flags."""
    named = {name.replace("_", "-"): value for name, value in load.items()}
    words = [
        f"--{'' if value else 'no'}{name}" if isinstance(value, bool) else f"--{name} {value}"
        for name, value in named.items()
    ]
    return f"`{' '.join(words)}`" if words else "none"


def _bits(result: Result) -> np.ndarray:
    """int32[tokens, 2]: each token and the bits of its log-probability."""
    return np.stack([np.array(result.tokens, "<i4"), np.array(result.logprobs, "<f4").view("<i4")], 1)


def stream_hash(result: Result) -> str:
    return hashlib.sha256(_bits(result).tobytes()).hexdigest()[:12]


def _difference(got: Result, want: Result) -> str | None:
    for index, (own, other) in enumerate(zip(_bits(got), _bits(want), strict=False)):
        if own[0] != other[0]:
            return f"token {index} is {own[0]}, not {other[0]}"
        if own[1] != other[1]:
            return f"the log-probability of token {index} is {got.logprobs[index]:.9g}, not {want.logprobs[index]:.9g}"
    return None if len(got.tokens) == len(want.tokens) else f"it has {len(got.tokens)} tokens, not {len(want.tokens)}"


def verdict(runs: Runs, baseline: Runs) -> str:
    """PASS, or FAIL or CRASH with the cause."""
    if runs.crash:
        return f"CRASH: {runs.crash}"
    if baseline.crash:
        return f"FAIL: {baseline.variant.name} left no stream to compare with"
    for number, result in enumerate(runs.streams, 1):
        if not np.isfinite(result.logprobs).all():
            return f"FAIL: run {number} has a log-probability that is not finite"
        if len(set(result.tokens)) < 2 or len(set(result.logprobs)) < 2:
            return f"FAIL: run {number} is constant, so its hash proves nothing"
        if difference := _difference(result, baseline.results[0]):
            return f"FAIL: run {number} differs from {baseline.variant.name}: {difference}"
    return "PASS"


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[logging.Logger]:
    logger, handler = logging.getLogger("strata_jax"), logging.FileHandler(path, "w", "utf-8")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield logger
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()


def run_variant(workload: Workload, variant: Variant, log: Path) -> Runs:
    load = workload.load | variant.load | {"reuse": False}  # every repeat reads the prompt from the start
    with _logging_to(log) as logger, mock.patch.dict(os.environ, variant.environment):
        try:
            with Engine.load(workload.model, **load) as engine:
                prompt = prompt_of_length(engine, workload.prompt_tokens)
                results = [engine.generate(prompt, **workload.request) for _ in range(workload.repeats)]
                drafts = engine.plan.draft_device is not None
                timed = engine.generate(prompt, **workload.request, time_drafts=True) if drafts else None
                return Runs(variant, results, timed)
        except Exception as error:
            logger.exception("%s crashed", variant.name)
            cause = str(error).partition("\n")[0]
            return Runs(
                variant, [], crash=cause if isinstance(error, StrataError) else f"{type(error).__name__}: {cause}"
            )


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Calls functions in a child process, so that this one holds no device. A child that dies is replaced."""

    def __init__(self, fresh: bool) -> None:
        """With `fresh`, so is one that has served a call."""
        self._fresh = fresh
        self._pool: ProcessPoolExecutor | None = None

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)
        spent = self._fresh
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            spent = True
            raise
        finally:
            if spent:
                self.__exit__()

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown()
            self._pool = None

    def run(self, workload: Workload, variant: Variant, out: Path) -> Runs:
        try:
            runs = self.call(run_variant, workload, variant, log_of(variant, out))
        except BrokenProcessPool:
            runs = Runs(variant, [], crash="its process died")
        print(f"{variant.name}: {runs.crash or stream_hash(runs.results[0])}", file=sys.stderr, flush=True)
        return runs


def log_of(variant: Variant, out: Path) -> Path:
    return make_folder(out / "logs") / f"{variant.name}.log"
