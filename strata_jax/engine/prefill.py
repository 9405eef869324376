"""Reading known tokens into a slot. Each public generator does a chunk's work at a time, as `Request.prefill`.

None holds a chunk's arrays when it yields: a decode step may come next, and its expert cache takes their memory back.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from strata_jax.decoding.stage import ModelOutput
from strata_jax.engine.prefix_cache import NO_PROMPT, SHORTEST, PrefixCache
from strata_jax.engine.request import Generation, Request
from strata_jax.engine.results import Progress, Score
from strata_jax.model import Residual
from strata_jax.runtime.model_runner import ModelRunner, Span

_SMALLEST_BUCKET = 32

type UseOutput = Callable[[Span, ModelOutput], object]


def bucket(count: int, chunk: int) -> int:
    """The rows that a chunk of `count` tokens is padded to: the chunk size, or a quarter of it, and so on."""
    while chunk % (4 * TILE) == 0 and chunk // 4 >= max(count, _SMALLEST_BUCKET):
        chunk //= 4
    return chunk


def _chunks(runner: ModelRunner, request: Request, end: int) -> Iterator[Span]:
    """They end at multiples of the chunk size, wherever reading began. The request counts each as read."""
    chunk = runner.plan.chunk
    while request.num_computed < end:
        start = request.num_computed
        count = min(end, (start // chunk + 1) * chunk) - start
        span = Span(
            slot=request.slot,
            tokens=request.tokens,
            start=start,
            length=count,
            state_position=request.state_position,
            attachment=request.attachment,
            record=request.observed.wants_experts,
        )
        request.num_computed = start + count
        request.state_position = start if runner.plan.prompts_in_windows else start + count
        yield span


def _read_chunk(runner: ModelRunner, request: Request, span: Span) -> Residual:
    read = runner.prefill(span, bucket(span.length, runner.plan.chunk))
    if request.observed.wants_every_position:
        captured: Any = runner.fetch(read.captured)
        experts = np.stack(runner.fetch(read.chunk_experts), 1) if read.chunk_experts else None
        request.observed.add(span.length, captured, experts)
    return read.residual


def _read_prompt_chunk(runner: ModelRunner, request: Generation, span: Span) -> None:
    residual = _read_chunk(runner, request, span)
    runner.fill_drafter(span, residual)
    runner.fill_own_proposer(span, residual, request.sampling)


def _branch_positions(branch_points: list[int], start: int, end: int, chunk: int) -> set[int]:
    """The positions from `start` to `end` whose snapshots will serve these branch points.

    A stop costs one more chunk, so a point soon after an earlier stop makes do with that.
    """
    positions, last = set(), start
    for shared in sorted(branch_points):
        position = shared - 1  # a snapshot includes the token after it
        if position < start:
            continue
        if position >= end:
            last = end
        elif position - last >= (max(SHORTEST, chunk // 16) if last else SHORTEST):
            last = position
        positions.add(last)
    return positions


def take_slot(runner: ModelRunner, cache: PrefixCache, request: Request) -> Iterator[bool]:
    """Save the K/V that the request's tokens will overwrite, and load what they reuse, a chunk's worth at a time."""
    length = runner.plan.shape.capacity if request.hooked else len(request.tokens)  # the slot is wiped after a hook
    for end in range(runner.plan.chunk, length, runner.plan.chunk):
        if cache.prepare(request.slot, end):
            yield True
    cache.prepare(request.slot, length)
    runner.attach(request.slot, request.attachment)


def prompt(runner: ModelRunner, cache: PrefixCache, request: Generation) -> Iterator[bool]:
    """All but the last 8 tokens, which the first decode step reads.

    That step gives the first token. And the snapshot here is from before the reply's opening marks: the one that a
    regenerated reply, or a history without its old reasoning, needs.
    """
    chunk, end = runner.plan.chunk, len(request.tokens) - TILE
    saves = cache.memory > 0 and not request.hooked  # a hooked request's state is of no use to any other
    branch_points = [*request.branch_points, cache.parting(request.scoped_prompt)] if saves else []
    snapshot = cache.resume(request.slot, request.scoped_prompt if saves else NO_PROMPT, cold=not request.may_resume)
    if snapshot:
        request.num_computed, request.state_position = snapshot.num_computed, snapshot.state_position
    yield from take_slot(runner, cache, request)
    if snapshot:
        runner.restore_recurrent(request.slot, snapshot.recurrent)
    request.result.reused_tokens = request.num_computed
    request.on_progress(Progress(request.num_computed, len(request.tokens), request.result.reused_tokens))
    branches = _branch_positions(branch_points, request.num_computed, end, chunk)
    if request.num_computed in branches:
        cache.expect_branch(request.slot)
    for stop in sorted({*branches, end}):
        for span in _chunks(runner, request, stop):
            _read_prompt_chunk(runner, request, span)
            position = request.num_computed
            request.on_progress(Progress(position, len(request.tokens), request.result.reused_tokens))
            if saves and (position in branches or position > end - chunk):  # the last chunk serves another question
                cache.save(request.slot, request.scoped_tokens, position, request.state_position)
            if position in branches:
                cache.expect_branch(request.slot)
            if position < end:
                yield True
    runner.begin(
        request.slot,
        request.tokens,
        request.sampling,
        num_computed=request.num_computed,
        state_position=request.state_position,
        max_length=request.max_length,
    )


def use_chunk(runner: ModelRunner, span: Span, residual: Residual, use: UseOutput) -> None:
    """The head takes a chunk a few rows at a time, since a whole chunk's logits would be gigabytes."""
    for first in range(0, span.length, MOST_WINDOW_ROWS):
        rows = min(MOST_WINDOW_ROWS, residual.streams.shape[0] - first)
        part = span._replace(start=span.start + first, length=min(rows, span.length - first))
        use(part, runner.compute_logits(residual, first, rows))


def read_all(runner: ModelRunner, request: Request, window: int | None, use: UseOutput) -> Iterator[bool]:
    """Give `use` the model's outputs for all of the request's tokens: read in chunks, or in windows of so many rows."""
    length = len(request.tokens)
    if window is None:
        for span in _chunks(runner, request, length):
            use_chunk(runner, span, _read_chunk(runner, request, span), use)
            yield True
        return
    for start in range(0, length, window):
        count, settled = min(window, length - start), max(0, start - window)
        span = Span(request.slot, request.tokens, start, count, settled, request.attachment)
        request.num_computed = start + span.length
        use(span, runner.read_window(span))
        yield True


def logits(runner: ModelRunner, request: Request, window: int | None) -> Iterator[bool]:
    out = np.empty((len(request.tokens), runner.config.vocab), np.float32)

    def keep(span: Span, output: ModelOutput) -> None:
        assert output.logits is not None
        out[span.start :][: span.length] = runner.fetch(output.logits.values)[: span.length]

    yield from read_all(runner, request, window, keep)
    request.result = out


def draft_logits(runner: ModelRunner, request: Request, window: int | None) -> Iterator[bool]:
    out = np.empty((len(request.tokens) - 1, runner.config.vocab), np.float32)

    def keep(span: Span, output: ModelOutput) -> None:
        paired = span._replace(length=min(span.length, len(out) - span.start))  # the last state has no token
        out[span.start :][: paired.length] = runner.draft_logits(paired, output.hidden, chunk=window is None)

    yield from read_all(runner, request, window, keep)
    request.result = out


def score(runner: ModelRunner, request: Request, alternatives: int) -> Iterator[bool]:
    parts = []

    def keep(span: Span, output: ModelOutput) -> None:
        parts.append(jax.tree.map(lambda each: each[: span.length], runner.rate(span, output)))

    yield from read_all(runner, request, None, keep)
    logprobs, top = jax.tree.map(lambda *each: np.concatenate(each)[:-1], *parts)  # nothing follows the last token
    rows = zip(top.ids[:, :alternatives].tolist(), top.values[:, :alternatives].tolist(), strict=True)
    listed = [list(zip(ids, values, strict=True)) for ids, values in rows] if alternatives else []
    request.result = Score(
        request.tokens, logprobs, listed, request.observed.experts(), request.observed.take_captured()
    )
