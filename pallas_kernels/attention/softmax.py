"""The online softmax that the attention kernels share, and the order of its sums.

A row's keys are cut into runs of 64 from the start of its list, and the runs are dealt in turn to 64 shares. Each share
takes in its keys 32 at a time. The shares are then added in their order. A running maximum is rounded up to an integer,
so every rescaling is by a power of two, and exact: it does not matter when it is done.

A window has a block for each share. A chunk goes through the shares one by one if it is `invariant`, and otherwise
gives all runs to one.
"""

import functools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import simt

RUN, HALF_RUN, SHARES = 64, 32, 64
FLOOR = -1e30  # a running maximum starts here, where its exponentials are still defined


class Running(NamedTuple):
    """Of a warp's 16 queries. A lane has two of them."""

    peaks: list[Any]
    totals: list[Any]  # over this lane's keys only, until `closed`
    sums: list[list[Any]]  # [tiles of 8 columns][4], as `simt.mma` has them

    @classmethod
    def empty(cls, columns: int) -> "Running":
        zero = np.float32(0)
        return cls([np.float32(FLOOR)] * 2, [zero] * 2, [[zero] * 4] * (columns // 8))

    def closed(self) -> "Running":
        """At the end of a share."""
        return self._replace(totals=[simt.lane_reduce(total, 4) for total in self.totals])


class Joining(NamedTuple):
    """How a closed share is added to the earlier ones, for each of a lane's two queries."""

    peaks: list[Array]
    old_fades: list[Array]
    new_fades: list[Array]

    @classmethod
    def of(cls, earlier: Running, share: Running) -> "Joining":
        peaks = list(map(jnp.maximum, earlier.peaks, share.peaks))
        fades = (
            [simt.exp2(own - peak) for own, peak in zip(each.peaks, peaks, strict=True)] for each in (earlier, share)
        )
        return cls(peaks, *fades)

    def add(self, earlier: list[Any], new: list[Array]) -> list[Array]:
        """Two totals, or the four sums of a tile."""
        queries = [2 * i // len(new) for i in range(len(new))]
        return [
            simt.fma(x, self.new_fades[query], old * self.old_fades[query])
            for old, x, query in zip(earlier, new, queries, strict=True)
        ]


def absorb(running: Running, scores: list[list[Array]], values: Iterable[Iterable[list[Array]]], dtype: Any) -> Running:
    """Take in half a run: scores [2 queries][8 keys], in base 2, and values [2 steps][column tiles][2 words]."""
    peaks = [
        jnp.maximum(old, simt.ceil(simt.lane_reduce(functools.reduce(jnp.maximum, own), 4, jnp.maximum)))
        for old, own in zip(running.peaks, scores, strict=True)
    ]
    fades = [simt.exp2(old - new) for old, new in zip(running.peaks, peaks, strict=True)]
    shares = [[simt.exp2(x - peak) for x in own] for own, peak in zip(scores, peaks, strict=True)]
    totals = [
        simt.fma(old, fade, functools.reduce(jnp.add, own))
        for old, fade, own in zip(running.totals, fades, shares, strict=True)
    ]
    sums = [[x * fades[i // 2] for i, x in enumerate(tile)] for tile in running.sums]
    for step, operands in enumerate(values):
        weights = [simt.pack_halves(own[i], own[i + 1], dtype) for i in (4 * step, 4 * step + 2) for own in shares]
        sums = [simt.mma(tile, weights, operand, dtype) for tile, operand in zip(sums, operands, strict=True)]
    return Running(peaks, totals, sums)


def finish(
    memory: SimpleNamespace, row: Any, head: Any, column: Any, sums: list[Array], total: Array, mask: Any
) -> None:
    """Divide, gate, and store consecutive columns of a head."""
    inverse = simt.reciprocal(total)
    values = [x * inverse for x in sums]
    if memory.gates is not None:
        gates = simt.load(memory.gates, row, head, column, words=len(values), offset=memory.out.shape[2], mask=mask)
        values = [x * simt.sigmoid(gate) for x, gate in zip(values, gates, strict=True)]
    simt.store_floats(memory.out, row, head, column, values=values, mask=mask)
