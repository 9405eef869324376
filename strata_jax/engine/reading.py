"""Reading known tokens into a slot, a chunk at a time. Each function is a generator that yields between chunks."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from strata_jax.decoding.pipeline import Pipeline
from strata_jax.decoding.programs import program
from strata_jax.decoding.sampling import MOST_ALTERNATIVES, best
from strata_jax.decoding.stage import Verdict
from strata_jax.engine.conversations import Conversations
from strata_jax.engine.job import Generation, Job
from strata_jax.model import Residual

_SMALLEST_BUCKET = 32


def bucket(count: int, chunk: int) -> int:
    """The rows that a chunk of `count` tokens is padded to: the chunk size, or a quarter of it, and so on."""
    while chunk % (4 * TILE) == 0 and chunk // 4 >= max(count, _SMALLEST_BUCKET):
        chunk //= 4
    return chunk


def _chunks(pipeline: Pipeline, job: Job, end: int, chunk: int) -> Iterator[tuple[int, int, Residual]]:
    """Chunks end at multiples of the chunk size, wherever reading began. One is in flight for each stage."""
    in_flight: collections.deque[Residual] = collections.deque()
    while job.position < end:
        start = job.position
        count = min(end, (start // chunk + 1) * chunk) - start
        in_flight.append(
            pipeline.read(job.slot, job.tokens, start, count, job.settled, bucket(count, chunk), chunk=True)
        )
        job.position = job.settled = start + count
        yield start, count, in_flight[-1]
        if len(in_flight) >= len(pipeline.stages) and job.position < end:
            jax.block_until_ready(in_flight.popleft())


def read_prompt(pipeline: Pipeline, conversations: Conversations, job: Generation, chunk: int) -> Iterator[None]:
    """All but the last 8 tokens, which the first round reads.

    That round gives the first token, and leaves a checkpoint from before the reply's opening marks: the one that a
    regenerated reply, or a history without its old reasoning, needs.
    """
    job.position, job.settled = conversations.resume(job.slot, job.tokens)
    job.result.reused_tokens, end = job.position, len(job.tokens) - TILE
    for start, count, residual in _chunks(pipeline, job, end, chunk):
        pipeline.fill_drafter(job.slot, residual, job.tokens, start, count)
        if job.position > end - chunk:  # the last whole chunk serves another question about the same long text
            conversations.checkpoint(job.slot, job.tokens, job.position, job.settled)
        if job.position < end:
            yield


def _windows(pipeline: Pipeline, job: Job, width: int) -> Iterator[tuple[int, int, Verdict]]:
    for start in range(0, len(job.tokens), width):
        count = min(width, len(job.tokens) - start)
        yield start, count, pipeline.read(job.slot, job.tokens, start, count, max(0, start - width), TILE, chunk=False)


def verdicts(pipeline: Pipeline, job: Job, chunk: int, window: int | None) -> Iterator[tuple[int, int, Verdict]]:
    """The head takes a chunk a few rows at a time, since a whole chunk's logits would be gigabytes."""
    if window:
        yield from _windows(pipeline, job, window)
        return
    for start, count, residual in _chunks(pipeline, job, len(job.tokens), chunk):
        for first in range(0, count, MOST_WINDOW_ROWS):
            size = min(MOST_WINDOW_ROWS, len(residual.streams) - first)
            part = Residual(lax.dynamic_slice_in_dim(residual.streams, first, size))
            yield start + first, min(size, count - first), pipeline.stages[-1].judge(part)


def read_logits(pipeline: Pipeline, job: Job, chunk: int, window: int | None, out: np.ndarray) -> Iterator[None]:
    for start, count, verdict in verdicts(pipeline, job, chunk, window):
        out[start : start + count] = np.asarray(verdict.logits)[:count]
        yield


def read_draft_logits(pipeline: Pipeline, job: Job, chunk: int, window: int | None, out: np.ndarray) -> Iterator[None]:
    assert pipeline.drafter is not None
    token_map = pipeline.drafter.head.token_map
    columns = slice(None) if token_map is None else np.asarray(token_map)
    for start, count, verdict in verdicts(pipeline, job, chunk, window):
        count = min(count, len(out) - start)
        logits = pipeline.drafter.logits(
            pipeline.entries(job.slot, verdict.hidden, job.tokens, start, count), chunk=not window
        )
        out[start : start + count, columns] = np.asarray(logits)[:count]
        yield


def _rate(verdict: Verdict, following: Array, *, alternatives: bool) -> list[Array]:
    logprobs = verdict.logits - verdict.normalizer[:, None]
    return [
        jnp.take_along_axis(logprobs, following[:, None], 1)[:, 0],
        *(best(logprobs, MOST_ALTERNATIVES) if alternatives else ()),
    ]


_rate_program = program(_rate, static=("alternatives",))


def read_scores(pipeline: Pipeline, job: Job, chunk: int, alternatives: bool, parts: list[Any]) -> Iterator[None]:
    """Appends, for each run of rows, the next tokens' log-probabilities and if asked the likeliest values and ids."""
    for start, count, verdict in verdicts(pipeline, job, chunk, None):
        following = pipeline.recent(job.tokens, start + 1, len(verdict.logits))[:, 0]
        parts.append(
            [each[:count] for each in jax.device_get(_rate_program(verdict, following, alternatives=alternatives))]
        )
        yield
