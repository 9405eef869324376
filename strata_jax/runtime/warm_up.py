"""Runs once each program that a request can need, so that none has to be compiled while others wait."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.options import LoadOptions
from strata_jax.runtime.pictures import Encoded
from strata_jax.runtime.runner import Runner
from strata_jax.runtime.steps import Window
from strata_jax.runtime.work import Admission, Chunk, PageCopy, Saved, Start


class _StepKind(NamedTuple):
    rows: int
    head_drafts: bool


def _step(runner: Runner, slot: int, *, kind: _StepKind, timed: bool) -> None:
    """A step with no rows changes nothing."""
    runner.memory.start(Start(0, slot, [0], 0, 0, max_length=0, sampling=SamplingParams.of()))
    runner.prepare_steps()
    pending = runner.steps.queue_window(Window([], kind.rows), head_drafts=kind.head_drafts, timed=timed)
    runner.steps.pause()
    runner.steps.collect(pending)


def _chunk(runner: Runner, slot: int, *, rows: int) -> None:
    """The slot has one page. It stands for all, as the chunk's results are of no use."""
    length = min(rows, runner.plan.max_context)
    runner.memory.write_table(slot, runner.memory.frames_of[slot][:1] * runner.plan.context_pages)
    chunk = Chunk(0, slot, [0] * length, 0, length, 0, sampling=SamplingParams.of(), output="ratings", is_warm_up=True)
    runner.prompts.read(chunk)
    if runner.pictures:
        picture = Encoded(start=1, values=np.zeros((1, runner.pictures.width), np.float32))
        runner.prompts.read(chunk._replace(output=None), [picture])


def _picture(runner: Runner, _: int, *, tokens: int) -> None:
    assert runner.pictures is not None
    runner.prompts.lend_to_encoder(runner.plan.rows_for_picture(tokens))
    runner.pictures.warm_up(tokens)


def _copies(runner: Runner, slot: int) -> None:
    page, first, second = Saved(), Saved(), Saved()
    runner.prepare_steps()
    frame = runner.memory.frames_of[slot][0]
    runner.memory.copy_pages([PageCopy(frame, page), PageCopy(page, frame), PageCopy(frame, frame)])
    runner.memory.save(slot, first)
    runner.memory.save(slot, second)
    for snapshot in (first, second):  # from RAM, and from the device
        runner.memory.admit(Admission(0, slot, None, snapshot))


def _begin_loops(runner: Runner, _: int, *, kinds: Iterable[_StepKind], compilers: Executor) -> None:
    """They are the largest programs, and compile or load on other threads while this one turns to the prompts'."""
    runner.prepare_steps()
    for kind in kinds:
        lowered = runner.steps.lower_loop(runner.memory.state, kind.rows, head_drafts=kind.head_drafts)
        compilers.submit(lowered.compile)  # the step's first run meets any error again


def tasks(runner: Runner, options: LoadOptions, *, time_drafts: bool) -> Iterator[Callable[[Runner, int], None]]:
    """Each must have run before the next is asked for."""
    may_go_without = runner.deployment.drafter is not None and options.batch > 1 and not options.batch_mtp
    choices = itertools.product({TILE, runner.plan.window_rows}, {True, not may_go_without})
    kinds = list(itertools.starmap(_StepKind, choices))
    with ThreadPoolExecutor(len(kinds), "strata-jax compiler") as compilers:
        if runner.steps.fuses:
            yield functools.partial(_begin_loops, kinds=kinds, compilers=compilers)
        yield from (functools.partial(_chunk, rows=rows) for rows in runner.plan.buckets)
        yield from (functools.partial(_picture, tokens=tokens) for tokens in runner.plan.picture_buckets)
    for kind, timed in itertools.product(kinds, {False, runner.steps.fuses and time_drafts}):
        yield functools.partial(_step, kind=kind, timed=timed)
    yield _copies
