"""DeltaNet's kernels. A head's state stays in registers: each thread holds 2 values by 16 keys of it."""

import functools
import math
from types import SimpleNamespace
from typing import Any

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
_CHUNK_VALUES = 32  # per block; a chunk's head is spread over four blocks to use more of the card

Patch = list[list[Array]]


def _own_keys(buffer: simt.Buffer, *index: Any, mask: Any = True) -> list[Array]:
    first = 4 * (simt.thread_index() & _LANES - 1)
    return [x for j in range(4) for x in simt.load(buffer, *index, first, words=4, offset=32 * j, mask=mask)]


def _store_patch(memory: simt.Buffer, slot: Any, head: Any, value: Array, patch: Patch) -> None:
    first = 4 * (simt.thread_index() & _LANES - 1)
    for i, held in enumerate(patch):
        for j in range(4):
            simt.store(memory, slot, head, value + i, first, values=held[4 * j : 4 * j + 4], offset=32 * j)


def _write(patch: Patch, key: list[Array], changes: list[Array], decay: Array) -> Patch:
    return [
        [simt.fma(k, change, x * decay) for k, x in zip(key, held, strict=True)]
        for held, change in zip(patch, changes, strict=True)
    ]


def _advance(
    patch: Patch, query: list[Array], key: list[Array], values: list[Array], beta: Array, decay: Array
) -> tuple[Patch, list[Array], list[Array]]:
    """One token. Returns the state, the changes that were written to it, and what the query reads."""
    changes = [beta * simt.fma(-decay, dot(held, key, _LANES), x) for held, x in zip(patch, values, strict=True)]
    patch = _write(patch, key, changes, decay)
    return patch, changes, [dot(held, query, _LANES) for held in patch]


def _replay(patch: Patch, updates: simt.Buffer, index: Any, value: Array, first: Array, end: Array) -> Patch:
    """Apply the noted updates of the positions from `first` to `end`; `index(position)` locates one."""

    def one_row(position: Array, patch: Patch) -> Patch:
        changes = simt.load(updates, *index(position), value, words=2, offset=KERNEL_DIM)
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
    value, leader = 2 * (thread >> 3), thread & _LANES - 1 == 0

    @simt.when(count > 0)
    def _() -> None:
        patch = [_own_keys(state.memory, slot, head, value + i, mask=settled > 0) for i in range(2)]
        column = head * KERNEL_DIM + 4 * lane
        gates = simt.load(memory.inputs.gate, first + warp, column, words=4, mask=warp < count)
        gains = simt.load(memory.weights.norm, 4 * lane, words=4)
        _stage_window(memory, slot, head, first, count, start, settled, grouped)
        patch = _replay(patch, memory.pending, lambda position: [position - settled], value, settled, start)
        _store_patch(state.memory, slot, head, value, patch)

        def one_row(offset: Array, patch: Patch) -> Patch:
            query, key = _own_keys(memory.query, offset), _own_keys(memory.key, offset)
            values, rates = simt.load(memory.value, offset, value, words=2), simt.load(memory.rates, offset, words=2)
            patch, changes, read = _advance(patch, query, key, values, *rates)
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
        threads=KERNEL_DIM // 2 * _LANES,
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
    head, quarter = simt.divide(simt.block_index(), KERNEL_DIM // _CHUNK_VALUES)
    key_head, _ = _key_head(head, rates.shape[0], key_heads, grouped)
    slot = simt.load_one(memory.slot)
    count, start, settled = (simt.load_one(each, slot) for each in memory.spans)
    own = 2 * (thread >> 3)
    value = quarter * _CHUNK_VALUES + own

    def copy_ahead(batch: Any) -> None:
        side, first = batch & 1, batch * STAGED
        for part in range(STAGED // 4):
            offset, quad = simt.divide(thread + 128 * part, simt.WARP)
            for target, source in ((memory.query, key_head), (memory.key, key_heads + key_head)):
                row = first + offset
                simt.copy_async(target, (side, offset, 4 * quad), heads, (row, source, 4 * quad), row < count)
        offset, quad = simt.divide(thread, _CHUNK_VALUES // 4)
        row, column = first + offset, quarter * _CHUNK_VALUES + 4 * quad
        simt.copy_async(memory.value, (side, offset, 4 * quad), heads, (row, 2 * key_heads + head, column), row < count)
        simt.copy_async(
            memory.rates,
            (side, 2 * thread),
            rates,
            (head, first + 2 * thread),
            (2 * thread < STAGED) & (first < count),
        )

    def one_batch(batch: Array, patch: Patch) -> Patch:
        simt.wait_for_copies()
        simt.barrier()
        copy_ahead(batch + 1)
        side = batch & 1

        def one_row(offset: Array, patch: Patch) -> Patch:
            query, key = _own_keys(memory.query, side, offset), _own_keys(memory.key, side, offset)
            values = simt.load(memory.value, side, offset, own, words=2)
            patch, _, read = _advance(patch, query, key, values, *simt.load(memory.rates, side, offset, words=2))
            simt.store(memory.read, batch * STAGED + offset, head, value, values=read, mask=thread & _LANES - 1 == 0)
            return patch

        return lax.fori_loop(0, jnp.minimum(count - batch * STAGED, STAGED), one_row, patch)

    copy_ahead(0)
    patch = [_own_keys(memory.memory, slot, head, value + i, mask=settled > 0) for i in range(2)]
    patch = _replay(patch, memory.updates, lambda position: [slot, position & RING - 1, head], value, settled, start)
    patch = lax.fori_loop(0, simt.divide(count + STAGED - 1, STAGED)[0], one_batch, patch)
    _store_patch(memory.memory, slot, head, value, patch)


def recur_chunk(
    prepared: Prepared, state: DeltaState, rows: Rows, grouped: bool, implementation: Implementation
) -> tuple[Array, DeltaState]:
    """The recurrence over a prompt chunk, token by token, so that where a chunk ends has no effect on it."""
    done = simt.launch(
        functools.partial(_chunk, grouped=grouped),
        "delta_chunk",
        implementation,
        blocks=state.memory.shape[1] * KERNEL_DIM // _CHUNK_VALUES,
        threads=_CHUNK_VALUES // 2 * _LANES,
        inputs={
            "prepared": prepared,
            "updates": state.updates,
            "slot": rows.slot,
            "spans": (rows.count, rows.start, rows.settled),
        },
        state={"memory": state.memory},
        outputs={"read": _floats(len(prepared.heads), *state.memory.shape[1:3])},
        shared={name: _floats(2, STAGED, KERNEL_DIM) for name in ("query", "key")}
        | {"value": _floats(2, STAGED, _CHUNK_VALUES), "rates": _floats(2, STAGED, 2)},
    )
    return done.read, state._replace(memory=done.memory)
