"""The kernel behind every matrix product: float16 operands on the tensor cores, float32 sums.

`segments` states the order of the sums. `by_segment` and `by_strip` are two ways to spread them over a card, and
`tiling` chooses. One launch runs several products, each in its own range of blocks.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache.arrival import Arrival
from pallas_kernels.products import by_segment, by_strip
from pallas_kernels.products.job import BySegment, ByStrip, Product, Share
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from pallas_kernels.weights.decoder import codebook_words

_SMALL_CODEBOOK = 8192  # bytes that even a block with little work can afford to copy


def _shared_codebooks(job: Product) -> dict[str, Any]:
    """By name, those that the job copies into shared memory, where scattered look-ups are quicker than in L1."""
    return {
        layout.format.codebook: table
        for layout, table in zip(job.layouts, job.tables, strict=True)
        if layout.format.codebook and (math.prod(table.shape) <= _SMALL_CODEBOOK or isinstance(job.tiling, ByStrip))
    }


def _share_codebooks(job: Product, copies: Mapping[str, Any], threads: int) -> Product:
    if not (shared := _shared_codebooks(job)):
        return job
    for name, table in shared.items():
        for first in range(0, math.prod(table.shape), 16 * threads):
            place = first + 16 * simt.thread_index()
            simt.copy_async(copies[name], (0, place), table, (0, place), place < math.prod(table.shape))
    simt.wait_for_copies()
    simt.barrier()
    names = [layout.format.codebook for layout in job.layouts]
    tables = (copies[name] if name in shared else table for name, table in zip(names, job.tables, strict=True))
    return dataclasses.replace(job, tables=tuple(tables))


def _run(job: Product, out: simt.Buffer, memory: SimpleNamespace, warps: int, block: Array) -> None:
    _, across_count, row_count = job.block_counts(warps)

    def multiply(job: Product, across: Any, expert: Any, row_at: Any) -> None:
        across, part = simt.divide(across, job.parts)
        share = Share(job, out, warps, across * job.strips_per_block(warps), part, expert, row_at)
        if isinstance(job.tiling, BySegment):
            by_segment.multiply(share, memory.partial)
        else:
            by_strip.multiply(share, memory.staging)

    with_tables = functools.partial(_share_codebooks, job, memory.codebooks, warps * simt.WARP)
    if job.pairs is None:
        size, rows = job.x.shape[0], TILE * job.tiling.row_tiles
        if size > MOST_WINDOW_ROWS:  # blocks that share the larger operand run together
            number, across = simt.divide(block, across_count)
        else:
            across, number = simt.divide(block, row_count)

        def row_at(place: Any) -> Array:
            row = number * rows + place
            return jnp.where(row < size, row, -1) if size % rows else row

        multiply(with_tables(), across, None, row_at)
        return

    which, first, across = simt.divide(block, row_count, across_count)
    first, groups = jnp.int32(first), job.expert.shape[1]

    def expert_of(group: Array) -> Array:
        return jnp.where(group < groups, simt.load_one(job.expert, which, group, mask=group < groups), -1)

    first_expert, ready = expert_of(first), with_tables()

    def one_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        group, expert = carry
        following = expert_of(group + row_count)

        @simt.when(expert >= 0)
        def _() -> None:
            multiply(ready, across, expert, functools.partial(simt.load_one, job.pairs, which, group))
            if isinstance(job.tiling, BySegment) or job.tiling.staged:
                simt.barrier()  # before the next group uses the shared memory

        return group + row_count, following

    lax.while_loop(lambda carry: carry[1] != -1, one_group, (first, first_expert))


class Launched(NamedTuple):
    outputs: list[Array]  # for each product: [parts, rows, weight rows padded to whole tiles]
    pool: Any


@functools.partial(jax.jit, static_argnames=("name", "implementation"))
def launch_products(
    jobs: Sequence[Product],
    name: str,
    implementation: simt.Implementation,
    *,
    arrival: Arrival | None = None,
    begun: Array | None = None,
) -> Launched:
    """With an `arrival`, a few more blocks copy experts into its pool, which products without `data` read meanwhile.

    `begun` is the last product's output, of which an earlier launch has computed the groups that are now `ELSEWHERE`.
    """
    jobs = [dataclasses.replace(job, tables=tuple(map(codebook_words, job.layouts))) for job in jobs]
    warps = max(job.tiling.warps for job in jobs)
    quads = max(by_segment.quads_held(job) if isinstance(job.tiling, BySegment) else 1 for job in jobs)
    staged = [by_strip.staging_shape(job) for job in jobs if isinstance(job.tiling, ByStrip) and job.tiling.staged]
    counts = [math.prod(job.block_counts(warps)) for job in jobs]
    order = np.argsort(counts, kind="stable").tolist()  # a small product that started last would finish alone
    copying = arrival.blocks(warps) if arrival else 0
    edges = np.cumsum([copying, *sorted(counts)]).tolist()
    outputs = [job.output for job in jobs]

    def body(memory: SimpleNamespace) -> None:
        block, outs = simt.block_index(), [*memory.outs, *memory.begun]
        if arrival:
            simt.when(block < copying)(lambda: memory.arrival.with_written(*memory.written).copy(warps))
        for i, first, end in zip(order, edges, edges[1:], strict=False):
            job = memory.jobs[i]
            job = job if job.data else dataclasses.replace(job, data=(memory.written.pool,))
            run = functools.partial(_run, job, outs[i], memory, warps, block - first)
            simt.when((first, end) == (0, edges[-1]) or (block >= first) & (block < end))(run)

    done = simt.launch(
        body,
        name,
        implementation,
        blocks=edges[-1],
        threads=warps * simt.WARP,
        inputs={"jobs": jobs, "arrival": arrival and arrival.with_written()},
        state={"written": arrival and arrival.written, "begun": [] if begun is None else [begun]},
        outputs={"outs": outputs if begun is None else outputs[:-1]},
        shared={
            "partial": jax.ShapeDtypeStruct((quads, 4 * simt.WARP), jnp.float32),
            "staging": jax.ShapeDtypeStruct((max(map(math.prod, staged), default=8),), jnp.float16),
            "codebooks": {name: table for job in jobs for name, table in _shared_codebooks(job).items()},
        },
    )
    return Launched([*done.outs, *done.begun], done.written and done.written.pool)
