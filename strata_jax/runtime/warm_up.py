"""Runs once each program that a request can need, so that none has to be compiled while others wait."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.options import LoadOptions
from strata_jax.runtime.pictures import Encoded
from strata_jax.runtime.runner import Runner
from strata_jax.runtime.steps import Window
from strata_jax.runtime.work import Admission, Chunk, PageCopy, Saved, Start


def _step(runner: Runner, slot: int, *, rows: int, head_drafts: bool, timed: bool) -> None:
    """A step with no rows changes nothing."""
    runner.memory.start(Start(0, slot, [0], 0, 0, max_length=0, sampling=SamplingParams.of()))
    runner.prepare_steps()
    pending = runner.steps.queue_window(Window([], rows), head_drafts=head_drafts, timed=timed)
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


def tasks(runner: Runner, options: LoadOptions, *, time_drafts: bool) -> list[Callable[[Runner, int], None]]:
    steps = itertools.product(
        {TILE, runner.plan.window_rows},
        {True, options.batch == 1 or options.batch_mtp},
        {False, runner.steps.fuses and time_drafts},
    )
    return [
        *(functools.partial(_step, rows=rows, head_drafts=drafts, timed=timed) for rows, drafts, timed in steps),
        *(functools.partial(_chunk, rows=rows) for rows in runner.plan.buckets),
        *(functools.partial(_picture, tokens=tokens) for tokens in runner.plan.picture_buckets),
        _copies,
    ]
