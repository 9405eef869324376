"""DeltaNet's kernels. A head's state stays in registers: each thread holds a few values by 16 keys of it."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.deltanet import rowwise
from pallas_kernels.deltanet.reference import RING, DeltaInputs, DeltaState, DeltaWeights
from pallas_kernels.deltanet.rowwise import KERNEL_DIM, STAGED, Prepared, dot
from pallas_kernels.rows import TILE, Rows
from pallas_kernels.simt import Implementation

_LANES = 8  # that share a value
_WINDOW_VALUES, _CHUNK_VALUES = 2, 4  # of a thread
_CHUNK_THREADS = 128
_ROWS_AT_ONCE = 4  # in a chunk's loop. Eight take twice as long a row.

Patch = list[list[Array]]


def _key_lane() -> Array:
    """Which of the lanes that share its values this one is."""
    return simt.thread_index() & _LANES - 1


def _first_value(count: int) -> Array:
    """Within the block, if each thread has so many."""
    return simt.divide(simt.thread_index(), _LANES)[0] * count


def _own_keys(buffer: simt.Buffer, *index: Any, mask: Any = True) -> list[Array]:
    first = 4 * _key_lane()
    return [x for j in range(4) for x in simt.load(buffer, *index, first, words=4, offset=32 * j, mask=mask)]


def _store_patch(memory: simt.Buffer, slot: Any, head: Any, value: Array, patch: Patch) -> None:
    first = 4 * _key_lane()
    for i, held in enumerate(patch):
        for j in range(4):
            simt.store(memory, slot, head, value + i, first, values=held[4 * j : 4 * j + 4], offset=32 * j)


def _look_up(patch: Patch, *vectors: list[Array]) -> list[list[Array]]:
    """What the state gives for each vector."""
    own_sums = [[dot(held, vector, lanes=1) for held in patch] for vector in vectors]
    return simt.lane_reduce(own_sums, _LANES, jnp.add)


def _write(patch: Patch, key: list[Array], changes: list[Array], decay: Array) -> Patch:
    return [
        [simt.fma(k, change, x * decay) for k, x in zip(key, held, strict=True)]
        for held, change in zip(patch, changes, strict=True)
    ]


class _Token(NamedTuple):
    """A thread's share of one row."""

    query: list[Array]
    key: list[Array]
    values: list[Array]
    beta: Array
    decay: Array

    @classmethod
    def staged(cls, memory: SimpleNamespace, index: tuple[Any, ...], values: int) -> "_Token":
        query, key = _own_keys(memory.query, *index), _own_keys(memory.key, *index)
        own = simt.load(memory.value, *index, _first_value(values), words=values)
        return cls(query, key, own, *simt.load(memory.rates, *index, words=2))

    def changes(self, recalled: list[Array]) -> list[Array]:
        """That it writes to the state, which gives `recalled` for its key."""
        return [self.beta * simt.fma(-self.decay, old, new) for old, new in zip(recalled, self.values, strict=True)]


def _replay(patch: Patch, updates: simt.Buffer, index: Any, value: Array, first: Array, end: Array) -> Patch:
    """Apply the noted updates of the positions from `first` to `end`; `index(position)` locates one."""

    def one_row(position: Array, patch: Patch) -> Patch:
        changes = simt.load(updates, *index(position), value, words=len(patch), offset=KERNEL_DIM)
        decay = simt.load_one(updates, *index(position), 2 * KERNEL_DIM)
        return _write(patch, _own_keys(updates, *index(position)), changes, decay)

    return lax.fori_loop(first, end, one_row, patch)


def _key_head(head: Array, heads: int, key_heads: int, grouped: bool) -> tuple[Array, Array]:
    """The key head that a value head reads, and whether it is the first value head to read that one."""
    if grouped:
        key_head, rank = simt.divide(head, heads // key_heads)
        return key_head, rank == 0
    return simt.divide(head, key_heads)[1], head < key_heads


def _stage_window(
    memory: SimpleNamespace,
    slot: Any,
    head: Array,
    first: Array,
    count: Array,
    start: Array,
    settled: Array,
    grouped: bool,
) -> None:
    """Two warps per row fill shared memory: one with its query and key, one with the rest and a row to replay."""
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    job, offset = simt.divide(warp, TILE)
    key_heads = (memory.inputs.qkv.shape[1] // KERNEL_DIM - memory.state.memory.shape[1]) // 2
    row, position, quad = first + offset, start + offset, 4 * lane
    convolve = functools.partial(rowwise.convolve, memory, slot, row, offset, position)

    @simt.when((job == 0) & (offset < count))
    def _() -> None:
        key_head, owner = _key_head(head, memory.state.memory.shape[1], key_heads, grouped)
        channel = key_head * KERNEL_DIM + quad
        query, key = convolve([channel, channel + key_heads * KERNEL_DIM], owner)
        query, key = rowwise.unit_length(query, rowwise.QUERY_SCALE), rowwise.unit_length(key)
        simt.store(memory.query, offset, quad, values=query)
        simt.store(memory.key, offset, quad, values=key)
        simt.store(memory.state.updates, slot, position & RING - 1, head, quad, values=key)

    @simt.when((job == 1) & (settled + offset < start))
    def _() -> None:
        for place in (quad, quad + KERNEL_DIM, quad + 2 * KERNEL_DIM):
            source = (slot, settled + offset & RING - 1, head)
            simt.copy_async(
                memory.pending, (offset, place), memory.state.updates, (*source, place), place <= 2 * KERNEL_DIM
            )

    @simt.when((job == 1) & (offset < count))
    def _() -> None:
        beta, decay = rowwise.beta_and_decay(memory, row, head)
        simt.store(memory.value, offset, quad, values=convolve([(2 * key_heads + head) * KERNEL_DIM + quad], True)[0])
        simt.store(memory.rates, offset, values=[beta, decay], mask=lane == 0)
        simt.store(
            memory.state.updates, slot, position & RING - 1, head, 2 * KERNEL_DIM, values=[decay] * 4, mask=lane == 0
        )

    simt.wait_for_copies()
    simt.barrier()


def _window(memory: SimpleNamespace, eps: float, sigmoid_gate: bool, grouped: bool) -> None:
    state, thread = memory.state, simt.thread_index()
    slot, head = simt.divide(simt.block_index(), state.memory.shape[1])
    first, count, start, settled = (simt.load_one(each, slot) for each in memory.spans)
    warp, lane = simt.divide(thread, simt.WARP)
    value, leader = _first_value(_WINDOW_VALUES), _key_lane() == 0

    @simt.when(count > 0)
    def _() -> None:
        patch = [_own_keys(state.memory, slot, head, value + i, mask=settled > 0) for i in range(_WINDOW_VALUES)]
        column = head * KERNEL_DIM + 4 * lane
        gates = simt.load(memory.inputs.gate, first + warp, column, words=4, mask=warp < count)
        gains = simt.load(memory.weights.norm, 4 * lane, words=4)
        _stage_window(memory, slot, head, first, count, start, settled, grouped)
        patch = _replay(patch, memory.pending, lambda position: [position - settled], value, settled, start)
        _store_patch(state.memory, slot, head, value, patch)

        def one_row(offset: Array, patch: Patch) -> Patch:
            token = _Token.staged(memory, (offset,), _WINDOW_VALUES)
            changes = token.changes(*_look_up(patch, token.key))
            patch = _write(patch, token.key, changes, token.decay)
            (read,) = _look_up(patch, token.query)
            cell = start + offset & RING - 1
            simt.store(state.updates, slot, cell, head, value, values=changes, offset=KERNEL_DIM, mask=leader)
            simt.store(memory.read, offset, value, values=read, mask=leader)
            return patch

        lax.fori_loop(0, count, one_row, patch)
        simt.barrier()

        @simt.when(warp < count)
        def _() -> None:
            read = simt.load(memory.read, warp, 4 * lane, words=4)
            values = rowwise.gated_norm(read, gains, gates, eps, sigmoid_gate)
            simt.store_floats(memory.out, first + warp, column, values=values)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def window(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    state: DeltaState,
    rows: Rows,
    eps: float,
    sigmoid_gate: bool,
    grouped: bool,
    implementation: Implementation,
) -> tuple[Array, DeltaState]:
    """The whole operation in one launch, with a block per slot and head."""
    done = simt.launch(
        functools.partial(_window, eps=eps, sigmoid_gate=sigmoid_gate, grouped=grouped),
        "delta_window",
        implementation,
        blocks=math.prod(state.memory.shape[:2]),
        threads=KERNEL_DIM // _WINDOW_VALUES * _LANES,
        inputs={"inputs": inputs, "weights": weights, "spans": (rows.first, rows.count, rows.start, rows.settled)},
        state={"state": state},
        outputs={"out": jax.ShapeDtypeStruct(inputs.gate.shape, jnp.float16)},
        shared={name: _floats(TILE, KERNEL_DIM) for name in ("query", "key", "value", "read")}
        | {"rates": _floats(TILE, 2), "pending": _floats(TILE, state.updates.shape[3])},
    )
    return done.out, done.state


def _chunk(memory: SimpleNamespace, grouped: bool) -> None:
    (heads, rates), thread = memory.prepared, simt.thread_index()
    key_heads = (heads.shape[1] - rates.shape[0]) // 2
    block_values = memory.value.shape[2]
    head, part = simt.divide(simt.block_index(), KERNEL_DIM // block_values)
    key_head, _ = _key_head(head, rates.shape[0], key_heads, grouped)
    slot = simt.load_one(memory.slot)
    count, start, settled = (simt.load_one(each, slot) for each in memory.spans)
    value, leader = part * block_values + _first_value(_CHUNK_VALUES), _key_lane() == 0

    def copy_ahead(batch: Any) -> None:
        side, first = batch & 1, batch * STAGED
        copies = [(memory.query, key_head, 0), (memory.key, key_heads + key_head, 0)]
        for target, source, column in [*copies, (memory.value, 2 * key_heads + head, part * block_values)]:
            quads = target.shape[2] // 4
            for earlier in range(0, STAGED * quads, _CHUNK_THREADS):
                offset, quad = simt.divide(earlier + thread, quads)
                row = first + offset
                simt.copy_async(target, (side, offset, 4 * quad), heads, (row, source, column + 4 * quad), row < count)
        simt.copy_async(
            memory.rates,
            (side, 2 * thread),
            rates,
            (head, first + 2 * thread),
            (2 * thread < STAGED) & (first < count),
        )

    def advance(batch: Array, number: Array, patch: Patch, *, rows: int) -> Patch:
        """By the `number`-th run of so many rows. One row's query and the next one's key see the same state."""
        first = number * rows
        token = _Token.staged(memory, (batch & 1, first), _CHUNK_VALUES)
        (recalled,) = _look_up(patch, token.key)
        for offset in range(rows):
            is_last = offset + 1 == rows
            following = token if is_last else _Token.staged(memory, (batch & 1, first + offset + 1), _CHUNK_VALUES)
            patch = _write(patch, token.key, token.changes(recalled), token.decay)
            if is_last:
                (read,) = _look_up(patch, token.query)
            else:
                recalled, read = _look_up(patch, following.key, token.query)
            simt.store(memory.read, batch * STAGED + first + offset, head, value, values=read, mask=leader)
            token = following
        return patch

    def one_batch(batch: Array, patch: Patch) -> Patch:
        simt.wait_for_copies()
        simt.barrier()
        copy_ahead(batch + 1)
        rows = jnp.minimum(count - batch * STAGED, STAGED)
        runs, left = simt.divide(rows, _ROWS_AT_ONCE)
        patch = lax.fori_loop(0, runs, functools.partial(advance, batch, rows=_ROWS_AT_ONCE), patch)
        return lax.fori_loop(rows - left, rows, functools.partial(advance, batch, rows=1), patch)

    copy_ahead(0)
    patch = [_own_keys(memory.memory, slot, head, value + i, mask=settled > 0) for i in range(_CHUNK_VALUES)]
    patch = _replay(patch, memory.updates, lambda position: [slot, position & RING - 1, head], value, settled, start)
    patch = lax.fori_loop(0, simt.divide(count + STAGED - 1, STAGED)[0], one_batch, patch)
    _store_patch(memory.memory, slot, head, value, patch)


def recur_chunk(
    prepared: Prepared, state: DeltaState, rows: Rows, grouped: bool, implementation: Implementation
) -> tuple[Array, DeltaState]:
    """The recurrence over a prompt chunk, token by token, so that where a chunk ends has no effect on it."""
    block_values = _CHUNK_THREADS // _LANES * _CHUNK_VALUES
    done = simt.launch(
        functools.partial(_chunk, grouped=grouped),
        "delta_chunk",
        implementation,
        blocks=state.memory.shape[1] * KERNEL_DIM // block_values,
        threads=_CHUNK_THREADS,
        inputs={
            "prepared": prepared,
            "updates": state.updates,
            "slot": rows.slot,
            "spans": (rows.count, rows.start, rows.settled),
        },
        state={"memory": state.memory},
        outputs={"read": _floats(len(prepared.heads), *state.memory.shape[1:3])},
        shared={name: _floats(2, STAGED, KERNEL_DIM) for name in ("query", "key")}
        | {"value": _floats(2, STAGED, block_values), "rates": _floats(2, STAGED, 2)},
    )
    return done.read, state._replace(memory=done.memory)
