"""Runs once each program that a request can need, so that none has to be compiled while others wait."""

from collections.abc import Iterator

from pallas_kernels.rows import TILE
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.engine import prefill
from strata_jax.engine.request import Request
from strata_jax.options import LoadOptions
from strata_jax.runtime.model_runner import ModelRunner, Span
from strata_jax.runtime.steps import Window


def _steps(runner: ModelRunner, options: LoadOptions, slot: int, timing: bool) -> Iterator[bool]:
    """A step with no rows changes nothing."""
    runner.begin(slot, [0], SamplingParams.of(), num_computed=0, state_position=0, max_length=0)
    always_drafts = options.batch == 1 or options.batch_mtp
    for rows in {TILE, runner.plan.window_rows}:
        for head_drafts in {True, always_drafts}:
            for timed in {False, runner.steps.fuses and timing}:
                step = runner.queue_step(Window([], rows), head_drafts=head_drafts, timed=timed)
                runner.pause()
                runner.steps.collect(step)
                yield True


def _chunks(runner: ModelRunner, slot: int) -> Iterator[bool]:
    plan = runner.plan
    span = Span(slot, [0, 0], start=0, length=1, state_position=0)
    for rows in sorted(
        {prefill.bucket(count, plan.chunk) for count in range(1, min(plan.chunk, plan.max_context) + 1)}
    ):
        residual = runner.prefill(span, rows).residual
        runner.fill_drafter(span, residual)
        prefill.use_chunk(runner, span._replace(length=rows), residual, lambda _, output: runner.rate(span, output))
        del residual  # a decode step may come next, and need its memory
        yield True


def _snapshots(runner: ModelRunner, slot: int) -> None:
    runner.restore_recurrent(slot, runner.fetch(runner.snapshot_recurrent(slot)))
    runner.write_block(slot, 0, runner.fetch(runner.read_block(slot, 0)))


def warm_up(runner: ModelRunner, request: Request, options: LoadOptions, timing: bool) -> Iterator[bool]:
    yield from _steps(runner, options, request.slot, timing)
    yield from _chunks(runner, request.slot)
    if options.reuse:
        _snapshots(runner, request.slot)
    request.result = True
