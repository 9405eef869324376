"""Finds the blocks with the best scores by a radix selection. A block is whatever has a score: tokens, or weights."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.simt import Implementation

MOST_CHOSEN = 4095
_DIGIT = 10  # bits that one pass of the selection settles
_THREADS = 1 << _DIGIT


def _threshold(memory: SimpleNamespace, row: Array, complete: Array, budget: int) -> list[Array]:
    """A score, found ten bits at a time, above which all blocks are taken; and how many with just that score are."""
    thread = simt.thread_index()

    def settle_digit(carry: list[Array]) -> list[Array]:
        number, prefix, wanted = carry
        known = 31 - _DIGIT * number
        shift = jnp.maximum(known - _DIGIT, 0)
        simt.store(memory.counts, thread, values=[0])
        simt.barrier()

        def count_four(first: Array) -> Array:
            for i, key in enumerate(simt.load(memory.scores, row, first, words=4)):
                matches = (first + i < complete) & (key >> known == prefix >> known)
                simt.atomic_increment(memory.counts, key >> shift & _THREADS - 1, matches)
            return first + 4 * _THREADS

        lax.while_loop(lambda first: first < complete, count_four, 4 * thread)
        simt.barrier()
        digit = _THREADS - 1 - thread
        count = simt.load_one(memory.counts, digit)
        above, _ = simt.block_scan(count, memory.scratch)
        holds = (above < wanted) & (wanted <= above + count)
        # If all blocks with this digit are taken, the later digits decide nothing: any score below them serves.
        takes_all, lowest = above + count == wanted, prefix | digit << shift
        found = [jnp.where(takes_all, lowest - 1, lowest), jnp.where(takes_all, 0, wanted - above)]
        simt.store(memory.found, values=found, mask=holds)
        simt.barrier()
        return [number + 1, *simt.load(memory.found, words=2)]

    first = [jnp.int32(0), jnp.int32(0), jnp.int32(budget)]
    return lax.while_loop(lambda carry: (carry[0] < 4) & (carry[2] > 0), settle_digit, first)[1:]


def _select(memory: SimpleNamespace, budget: int, shift: int) -> None:
    """A thread block per row. Scores are not negative, so their bits sort as integers."""
    row, thread = simt.block_index(), simt.thread_index()
    complete = simt.load_one(memory.length, row) >> shift
    for first in range(0, budget + 1, _THREADS):
        place = first + thread
        fixed = (place == budget) | (place < budget) & (complete <= budget)
        simt.store(
            memory.blocks,
            row,
            place,
            values=[jnp.where(place == budget, complete, jnp.minimum(place, complete))],
            mask=fixed,
        )

    @simt.when(complete > budget)
    def _() -> None:
        threshold, ties = _threshold(memory, row, complete, budget)
        share = (complete + _THREADS - 1) >> _DIGIT

        def sweep(counts: Array, write: bool) -> Array:
            """Over this thread's consecutive blocks; `counts` has the better ones in 12 bits, then the ties."""

            def one(block: Array, counts: Array) -> Array:
                key = simt.load_one(memory.scores, row, block)
                if write:
                    taken = (key > threshold) | (key == threshold) & (counts >> 12 < ties)
                    simt.store(
                        memory.blocks,
                        row,
                        (counts & 4095) + jnp.minimum(counts >> 12, ties),
                        values=[block],
                        mask=taken,
                    )
                return counts + jnp.where(key > threshold, 1, jnp.where(key == threshold, 4096, 0))

            return lax.fori_loop(thread * share, jnp.minimum((thread + 1) * share, complete), one, counts)

        sweep(simt.block_scan(sweep(jnp.int32(0), write=False), memory.scratch)[0], write=True)


def launch_selection(
    scores: Array, length: Array, budget: int, name: str, *, shift: int = 0, implementation: Implementation
) -> Array:
    """int32[rows, budget + 1]: each row's best blocks in rising order, filled up with its count of blocks.

    `scores` are the bits of floats that are not negative, int32[rows, a multiple of 4]. A row has `length >> shift`.
    """
    integers = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    return simt.launch(
        functools.partial(_select, budget=budget, shift=shift),
        name,
        implementation,
        blocks=len(scores),
        threads=_THREADS,
        inputs={"scores": scores, "length": length},
        outputs={"blocks": integers((len(scores), budget + 1))},
        shared={"counts": integers((_THREADS,)), "scratch": integers((simt.WARP,)), "found": integers((2,))},
    ).blocks


def best_blocks(scores: Array, count: int, *, implementation: Implementation) -> Array:
    """int32[count] in rising order, from float32[blocks] that are not negative. Of equal scores the earlier wins."""
    if not 0 < count <= min(MOST_CHOSEN, len(scores)):
        raise ValueError(f"cannot choose {count} of {len(scores)} blocks; the kernel takes at most {MOST_CHOSEN}")
    if implementation == "reference":
        return jnp.sort(lax.top_k(scores, count)[1])
    bits = jnp.pad(lax.bitcast_convert_type(scores, jnp.int32), (0, -len(scores) % 4))
    length = jnp.full(1, len(scores), jnp.int32)
    return launch_selection(bits[None], length, count, "top_k", implementation=implementation)[0, :count]
