"""The PTX instructions that the kernels use, each beside its NumPy twin.

A "word" is a uint32; two 16-bit floats in one word are "halves", the first in the low bits.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.simt.interpreter import Machine
from pallas_kernels.simt.memory import Buffer
from pallas_kernels.simt.tracing import Address, issue

Scalar = Any  # a traced scalar or a Python number
WORD, INT, FLOAT = np.dtype(np.uint32), np.dtype(np.int32), np.dtype(np.float32)
_HALF_NAMES = {np.dtype(jnp.float16): "f16", np.dtype(jnp.bfloat16): "bf16"}


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _vector(count: int) -> str:
    return f".v{count}.b32" if count > 1 else ".b32"


def thread_index() -> Array:
    return issue("mov.u32 $0, %tid.x;", lambda machine: [machine.thread], [], [INT])[0]


def block_index() -> Array:
    return issue("mov.u32 $0, %ctaid.x;", lambda machine: [machine.block], [], [INT])[0]


def barrier() -> None:
    """Wait for the whole block, and see what it wrote."""
    issue("bar.sync 0;", Machine.barrier, [], [], ordered=True)


def issue_loads() -> None:
    """Keep the loads above from being moved down to their uses, where their latencies would add up.

    The assembler does that to save registers. It moves nothing across a profiling event, which has no other effect.
    """
    issue("pmevent 0;", lambda _: None, [], [], ordered=True)


def fence() -> None:
    """Order this thread's `volatile` loads and stores as the host and other cards see them."""
    issue("fence.acq_rel.sys;", lambda _: None, [], [], ordered=True)


def milliseconds() -> Array:
    """A clock that ticks every 2^20 nanoseconds, and wraps."""
    text = "{ .reg .b64 t; mov.u64 t, %globaltimer; shr.u64 t, t, 20; cvt.u32.u64 $0, t; }"
    return issue(text, lambda _: [np.int32(time.monotonic_ns() >> 20 & 0x7FFFFFFF)], [], [INT], ordered=True)[0]


def load(
    buffer: Buffer,
    *index: Scalar,
    words: int,
    offset: int = 0,
    mask: Scalar = True,
    once: bool = False,
    volatile: bool = False,
    acquire: bool = False,
) -> list[Array]:
    """Read consecutive words; zeros where `mask` is false.

    Data that is read `once` stays out of the L1 cache. A `volatile` read passes every cache, so it sees what the host
    has written meanwhile. To `acquire` does too, and later reads then see what the host wrote before that.
    """
    if words > 4:
        step = 16 // buffer.dtype.itemsize
        how = {"mask": mask, "once": once, "volatile": volatile, "acquire": acquire}
        parts = (load(buffer, *index, words=4, offset=offset + i * step, **how) for i in range(words // 4))
        return [word for part in parts for word in part]

    def twin(machine: Machine, address: np.ndarray, wanted: Any = True) -> list[np.ndarray]:
        storage, chosen, places = machine.access(buffer, address, words, wanted, writes=False)
        values = np.zeros((words, *machine.shape), np.uint32)
        values[:, chosen] = storage[places].T
        return list(values.view(buffer.word_type))

    if buffer.space == "mapped":
        once, volatile = False, True
    cached = "global.nc" if buffer.space == "input" else buffer.space
    space = "acquire.sys.global" if acquire else "volatile.global" if volatile else cached
    text = f"ld.{space}{'.L1::no_allocate' * once}{_vector(words)} {_registers(0, words)}, [${words}];"
    operands = [Address(buffer, index, offset)]
    if mask is not True:
        text = "".join(f"mov.b32 ${i}, 0; " for i in range(words)) + f"@${words + 1} {text}"
        operands.append(mask)
    return issue(text, twin, operands, [buffer.word_type] * words, ordered=True)


def load_one(buffer: Buffer, *index: Scalar, mask: Scalar = True) -> Array:
    return load(buffer, *index, words=1, mask=mask)[0]


def load_transposed(buffer: Buffer, *index: Scalar, offset: int = 0) -> list[Array]:
    """Four 8 x 8 matrices of halves from shared memory. Lane l points at row l % 8 of matrix l // 8.

    With g = lane // 4 and t = lane % 4, it receives the halves at [2t, g] and [2t + 1, g] of each.
    """

    def twin(machine: Machine, address: np.ndarray) -> list[np.ndarray]:
        storage, chosen, places = machine.access(buffer, address, 4, True, writes=False)
        rows = np.zeros((*machine.shape, 4), np.uint32)
        rows[chosen] = storage[places]
        columns = rows.view(np.uint16).reshape(-1, 4, 8, 8).transpose(1, 0, 3, 2)
        return list(np.ascontiguousarray(columns).view(np.uint32).reshape(4, *machine.shape))

    text = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {_registers(0, 4)}, [$4];"
    return issue(text, twin, [Address(buffer, index, offset)], [WORD] * 4, ordered=True)


def store(
    buffer: Buffer,
    *index: Scalar,
    values: Sequence[Scalar],
    offset: int = 0,
    mask: Scalar = True,
    volatile: bool = False,
) -> None:
    """Write consecutive words where `mask` is true. A `volatile` write is for memory that the host watches."""
    if len(values) > 4:
        for i in range(0, len(values), 4):
            moved = offset + i * 4 // buffer.dtype.itemsize
            store(buffer, *index, values=values[i : i + 4], offset=moved, mask=mask, volatile=volatile)
        return

    def twin(machine: Machine, address: np.ndarray, wanted: np.ndarray, *data: np.ndarray) -> None:
        storage, chosen, places = machine.access(buffer, address, len(data), wanted, writes=True)
        storage[places] = np.stack([machine.spread(each)[chosen].view(np.uint32) for each in data], 1)

    space = "volatile.global" if volatile or buffer.space == "mapped" else buffer.space
    text = f"@$1 st.{space}{_vector(len(values))} [$0], {_registers(2, len(values))};"
    issue(text, twin, [Address(buffer, index, offset), mask, *values], [], ordered=True)


def copy_async(target: Buffer, at: Sequence[Scalar], source: Buffer, start: Sequence[Scalar], mask: Scalar) -> None:
    """Begin copying 16 bytes into shared memory. `wait_for_copies` and then a barrier make them visible."""

    def twin(machine: Machine, to: np.ndarray, origin: np.ndarray, wanted: np.ndarray) -> None:
        data, _, read = machine.access(source, origin, 4, wanted, writes=False)
        storage, _, written = machine.access(target, to, 4, wanted, writes=True)
        storage[written] = data[read]

    operands = [Address(target, at), Address(source, start), mask]
    issue("@$2 cp.async.cg.shared.global [$0], [$1], 16;", twin, operands, [], ordered=True)


def wait_for_copies() -> None:
    issue("cp.async.wait_all;", lambda _: None, [], [], ordered=True)


def atomic_increment(counters: Buffer, index: Scalar, mask: Scalar) -> None:
    """Add 1 to an integer in shared memory. Unlike a float sum, the result does not depend on the order."""

    def twin(machine: Machine, address: np.ndarray, wanted: np.ndarray) -> None:
        storage, _, places = machine.access(counters, address, 1, wanted, writes=None)
        np.add.at(storage, places, 1)

    issue("@$1 red.shared.add.u32 [$0], 1;", twin, [Address(counters, [index]), mask], [], ordered=True)


def take_ticket(counters: Buffer, index: Scalar, mask: Scalar) -> Array:
    """`atomic_increment`, which also returns the count before it. Threads get theirs in no fixed order."""

    def twin(machine: Machine, address: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
        storage, chosen, places = machine.access(counters, address, 1, wanted, writes=None)
        order = np.argsort(places[:, 0], kind="stable")[::-1]  # backwards, lest a kernel rely on the threads' order
        descending, taken = places[order, 0], np.zeros(len(order), np.int32)
        taken[order] = storage[descending] + np.arange(len(order)) - np.searchsorted(-descending, -descending)
        np.add.at(storage, places, 1)
        tickets = np.zeros(machine.shape, np.int32)
        tickets[chosen] = taken
        return [tickets]

    text = "mov.b32 $0, 0; @$2 atom.shared.add.u32 $0, [$1], 1;"
    return issue(text, twin, [Address(counters, [index]), mask], [INT], ordered=True)[0]


def _shuffle(mode: str, source: Callable[[np.ndarray], np.ndarray], value: Array, operand: Scalar) -> Array:
    def twin(machine: Machine, data: np.ndarray, argument: np.ndarray) -> list[np.ndarray]:
        lanes = source(machine.warps(argument).astype(np.int64)) % 32
        return [np.take_along_axis(machine.warps(data), lanes, 1).reshape(machine.shape)]

    text = f"shfl.sync.{mode}.b32 $0, $1, $2, 31, 0xffffffff;"
    return issue(text, twin, [value, operand], [value.dtype], ordered=True)[0]


def shuffle(value: Array, lane: Scalar) -> Array:
    """The value that another lane of this warp holds."""
    return _shuffle("idx", lambda lanes: lanes, value, lane)


def shuffle_xor(value: Array, bits: int) -> Array:
    return _shuffle("bfly", lambda flipped: np.arange(32) ^ flipped, value, bits)


def in_register(constant: int) -> Array:
    """A constant that the assembler cannot see through, and so does not set up again before every use."""
    text = f"{{ .reg .b32 a, b; and.b32 a, $1, 1; add.u32 a, a, {constant}; and.b32 b, $1, 30; "
    text += "shfl.sync.idx.b32 $0, a, b, 31, 0xffffffff; }"  # from an even lane, which added nothing
    return issue(text, lambda *_: [np.uint32(constant)], [thread_index()], [WORD])[0]


def warp_max(value: Array) -> Array:
    """The largest int32 in the warp."""

    def twin(machine: Machine, data: np.ndarray) -> list[np.ndarray]:
        return [np.repeat(machine.warps(data).max(1), 32).reshape(machine.shape)]

    return issue("redux.sync.max.s32 $0, $1, 0xffffffff;", twin, [value], [INT], ordered=True)[0]


def as_float(word: Array) -> Array:
    return lax.bitcast_convert_type(word, FLOAT)


def as_word(value: Array) -> Array:
    return lax.bitcast_convert_type(value, WORD)


def fma(a: Scalar, b: Scalar, c: Scalar) -> Array:
    """a * b + c with one rounding, whatever the compiler would have chosen."""
    text = "fma.rn.f32 $0, $1, $2, $3;"
    return issue(text, lambda _, x, y, z: [x.astype(float) * y + z], [a, b, c], [FLOAT])[0]


def ceil(value: Scalar) -> Array:
    return issue("cvt.rpi.f32.f32 $0, $1;", lambda _, x: [np.ceil(x)], [value], [FLOAT])[0]


def exp2(value: Scalar) -> Array:
    return issue("ex2.approx.ftz.f32 $0, $1;", lambda _, x: [np.exp2(x)], [value], [FLOAT])[0]


def log2(value: Scalar) -> Array:
    return issue("lg2.approx.ftz.f32 $0, $1;", lambda _, x: [np.log2(x)], [value], [FLOAT])[0]


def reciprocal(value: Scalar) -> Array:
    """Good to the last bit but one. A true division branches, and no load is moved up past a branch."""
    return issue("rcp.approx.ftz.f32 $0, $1;", lambda _, x: [1 / x], [value], [FLOAT])[0]


def mask_into(word: Scalar, mask: Scalar, others: Scalar) -> Array:
    """word & mask | others, in one instruction."""
    text = "lop3.b32 $0, $1, $2, $3, 0xEA;"
    return issue(text, lambda _, a, b, c: [a & b | c], [word, mask, others], [WORD])[0]


def permute_bytes(low: Scalar, high: Scalar, selector: Scalar) -> Array:
    """Byte i of the result is the byte of (low, high) that nibble i of `selector` names; from 8 up, its sign."""

    def twin(_: Machine, a: np.ndarray, b: np.ndarray, nibbles: np.ndarray) -> list[Any]:
        both = a.astype(np.uint64) | b.astype(np.uint64) << 32
        chosen = [both >> 8 * (nibbles >> 4 * i & 7) & 255 for i in range(4)]
        return [sum(np.where(nibbles >> 4 * i & 8, (x >> 7) * 255, x) << 8 * i for i, x in enumerate(chosen))]

    return issue("prmt.b32 $0, $1, $2, $3;", twin, [low, high, selector], [WORD])[0]


def _split(words: np.ndarray, dtype: Any = np.float16) -> np.ndarray:
    return np.ascontiguousarray(words[..., None]).view(dtype).astype(np.float64)


def _join(halves: np.ndarray, dtype: Any = np.float16) -> list[np.ndarray]:
    return [halves.astype(dtype).view(np.uint32)[..., 0]]


def pack_halves(first: Scalar, second: Scalar, dtype: Any = jnp.float16) -> Array:
    """Round two floats into one word. A value past the type's range becomes its largest."""
    limit = float(jnp.finfo(dtype).max)

    def twin(_: Machine, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        return _join(np.stack(np.broadcast_arrays(a, b), -1).clip(-limit, limit), dtype)

    text = f"cvt.rn.satfinite.{_HALF_NAMES[np.dtype(dtype)]}x2.f32 $0, $2, $1;"
    return issue(text, twin, [first, second], [WORD])[0]


def unpack_halves(word: Array) -> list[Array]:
    """The two float16 values of a word, as float32."""
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return issue(text, lambda _, x: list(np.moveaxis(_split(x), -1, 0)), [word], [FLOAT] * 2)


def repeat_half(word: Array, which: int) -> Array:
    """One half of a word in both halves. It costs nothing: the assembler folds it into the arithmetic that uses it."""
    text = f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{which}, h{which}}}; }}"
    return issue(text, lambda _, x: [(x >> 16 * which & 0xFFFF) * 0x10001], [word], [WORD])[0]


def half_sub(a: Scalar, b: Scalar) -> Array:
    return issue("sub.rn.f16x2 $0, $1, $2;", lambda _, x, y: _join(_split(x) - _split(y)), [a, b], [WORD])[0]


def half_mul(a: Scalar, b: Scalar) -> Array:
    return issue("mul.rn.f16x2 $0, $1, $2;", lambda _, x, y: _join(_split(x) * _split(y)), [a, b], [WORD])[0]


def half_fma(a: Scalar, b: Scalar, c: Scalar) -> Array:
    def twin(_: Machine, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> list[np.ndarray]:
        return _join(_split(x) * _split(y) + _split(z))

    return issue("fma.rn.f16x2 $0, $1, $2, $3;", twin, [a, b, c], [WORD])[0]


def mma(sums: Sequence[Scalar], a: Sequence[Scalar], b: Sequence[Scalar], dtype: Any = jnp.float16) -> list[jax.Array]:
    """One warp's tensor-core product: sums[16, 8] + a[16, 16] @ b[16, 8].

    With g = lane // 4 and t = lane % 4, a lane holds
        a:    the halves at [g, 2t:], [g + 8, 2t:], [g, 2t + 8:] and [g + 8, 2t + 8:]
        b:    the halves at [2t:, g] and [2t + 8:, g]
        sums: the floats at [g, 2t], [g, 2t + 1], [g + 8, 2t] and [g + 8, 2t + 1]
    """

    def twin(machine: Machine, *registers: np.ndarray) -> list[np.ndarray]:
        quads = [_split(machine.warps(word), dtype).reshape(-1, 8, 8) for word in registers[:6]]
        left, right = np.block([[quads[0], quads[2]], [quads[1], quads[3]]]), np.block([quads[4], quads[5]])
        product = (left @ right.swapaxes(1, 2)).reshape(-1, 2, 32, 2)
        return [registers[6 + i] + product[:, i // 2, :, i % 2].reshape(machine.shape) for i in range(4)]

    name = _HALF_NAMES[np.dtype(dtype)]
    registers = ", ".join([_registers(0, 4), _registers(4, 4), _registers(8, 2), _registers(10, 4)])
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {registers};"
    return issue(text, twin, [*a, *b, *sums], [FLOAT] * 4, ordered=True)
