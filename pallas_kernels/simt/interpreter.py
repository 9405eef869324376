"""Runs a traced kernel body in NumPy, all threads in lockstep.

Values have the shape [blocks, threads]. Branches and loops narrow a mask of active threads. An address that is out of
bounds or misaligned, or shared memory that two threads use with no barrier between, raises `KernelFault`.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_kernels.simt.memory import Buffer
from pallas_kernels.simt.tracing import Pointer, evaluate

POISON = 0x7FC17FC1  # not a number as one float32 or as two halves, and far out of range as an index
_NOBODY, _MANY = -1, -2


class KernelFault(RuntimeError):
    """A fault that a GPU would answer with a crash or with wrong numbers."""


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda a, b: a.astype(np.uint32) >> b.astype(np.uint32),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "convert_element_type": lambda a: a,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def _byte_offset(pointer: Pointer, indices: list[np.ndarray]) -> Any:
    terms = zip(pointer.strides, indices, strict=True)
    return pointer.constant + sum(stride * index.astype(np.int64) for stride, index in terms)


class Machine:
    """Some blocks of one launch. `memory` holds each global buffer as flat uint32 words."""

    def __init__(self, blocks: np.ndarray, threads: int, memory: Mapping[Buffer, np.ndarray]) -> None:
        self.shape = (len(blocks), threads)
        self.block = self.spread(blocks[:, None].astype(np.int32))
        self.thread = self.spread(np.arange(threads, dtype=np.int32))
        self.active = np.ones(self.shape, bool)
        self._blocks = len(blocks)  # that have shared memory, also once some are left out
        self._shared_of = np.arange(len(blocks))  # for each block that runs, which of those it is
        self._memory = dict(memory)
        self._users: dict[Buffer, np.ndarray] = {}  # [reader or writer, word]: who used it since the last barrier

    def spread(self, value: Any) -> np.ndarray:
        return np.broadcast_to(value, self.shape)

    def warps(self, value: Any) -> np.ndarray:
        """View as [warps, 32] for an instruction that whole warps must run together."""
        active = self.active.reshape(-1, 32)
        if (active.any(1) != active.all(1)).any():
            raise KernelFault("a warp-wide instruction ran in part of a warp")
        return self.spread(value).reshape(-1, 32)

    def barrier(self) -> None:
        arrived = self.active.any(1)
        if (arrived != self.active.all(1)).any():
            raise KernelFault("only part of a block reached a barrier")
        for users in self._users.values():
            users.reshape(2, self._blocks, -1)[:, self._shared_of[arrived]] = _NOBODY

    def access(
        self, buffer: Buffer, address: Any, count: int, mask: Any, writes: bool | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Check an access (`writes` is None for an atomic). Returns the storage, the threads and their words."""
        buffer, chosen = buffer.viewed or buffer, self.active & mask
        start = self.spread(address)[chosen]
        size = math.prod(buffer.shape) * buffer.dtype.itemsize
        if start.size and (start.min() < 0 or start.max() + 4 * count > size or (start % (4 * count)).any()):
            raise KernelFault(f"{count} words at bytes {start.min()}..{start.max()} of {buffer.dtype}{buffer.shape}")
        words = start[:, None] // 4 + np.arange(count)
        if buffer.space == "shared":
            if buffer not in self._memory:
                self._memory[buffer] = np.full(self._blocks * size // 4, POISON, np.uint32)
                self._users[buffer] = np.full((2, self._blocks * size // 4), _NOBODY, np.int32)
            words += self._shared_of[np.nonzero(chosen)[0], None] * (size // 4)
            user = np.full(start.shape, self.shape[1]) if writes is None else self.thread[chosen]
            self._check_race(buffer, words, user[:, None], writes is not False)
        return self._memory[buffer], chosen, words

    def _check_race(self, buffer: Buffer, words: np.ndarray, user: np.ndarray, writes: bool) -> None:
        users = self._users[buffer]
        before = users[:, words]
        by_others = (before != _NOBODY) & (before != user)
        if by_others[1].any() or (writes and by_others[0].any()):
            raise KernelFault(f"a race on shared {buffer.dtype}{buffer.shape}: a barrier is missing")
        record = users[int(writes)]
        record[words] = user
        record[words[by_others[int(writes)] | (record[words] != user)]] = _MANY

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[np.ndarray]:
        return evaluate(jaxpr, arguments, np.asarray, self._apply)

    def _apply(self, equation: Any, operands: list[np.ndarray]) -> list[np.ndarray]:
        results = self._evaluate(equation.primitive.name, equation.params, operands)
        return [
            np.asarray(result).astype(variable.aval.dtype, copy=False)
            for result, variable in zip(results, equation.outvars, strict=True)
        ]

    def _evaluate(self, name: str, params: Mapping[str, Any], operands: list[np.ndarray]) -> Sequence[Any]:
        match name:
            case "simt_instruction":
                instruction = params["instruction"]
                return instruction.twin(self, *instruction.operands(operands, _byte_offset)) or []
            case "jit":
                return self.run(params["jaxpr"], operands)
            case "bitcast_convert_type":
                return [operands[0].view(params["new_dtype"])]
            case "cond":
                results: Sequence[Any] = [0] * len(params["branches"][0].outvars)
                for number, branch in enumerate(params["branches"]):
                    results = self._run_where(operands[0] == number, branch, operands[1:], results)
                return results
            case "scan":
                fixed = len(operands) - len(params["jaxpr"].outvars)
                carry = operands[fixed:]
                for _ in range(params["length"]):
                    carry = self.run(params["jaxpr"], operands[:fixed] + carry)
                return carry
            case "while":
                first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                carry = operands[second:]
                while (self.active & (going := self.run(params["cond_jaxpr"], operands[:first] + carry)[0])).any():
                    carry = self._run_where(going, params["body_jaxpr"], operands[first:second] + carry, carry)
                return carry
        return [_ELEMENTWISE[name](*operands)]

    def _run_where(self, taken: Any, jaxpr: Any, arguments: Sequence[Any], others: Sequence[Any]) -> list[np.ndarray]:
        branch = copy.copy(self)  # with the same memory
        branch.active = self.active & taken
        is_busy = branch.active.any(1)
        if not is_busy.any():
            results = others
        elif is_busy.all():
            results = branch.run(jaxpr, arguments)
        else:
            results = branch._run_only(np.flatnonzero(is_busy), jaxpr, arguments)  # noqa: SLF001
        return [np.where(taken, new, old) for new, old in zip(results, others, strict=True)]

    def _run_only(self, busy: np.ndarray, jaxpr: Any, arguments: Sequence[Any]) -> list[np.ndarray]:
        """Leave out the other blocks for good. Most of a window's grid has no work, and would take most of the time."""

        def of_busy(value: Any) -> Any:
            return value[busy] if np.ndim(value) == 2 and len(value) > 1 else value

        whole_shape, self.shape = self.shape, (len(busy), self.shape[1])
        self.block, self.thread, self.active = self.block[busy], self.thread[busy], self.active[busy]
        self._shared_of = self._shared_of[busy]
        results = []
        for result in self.run(jaxpr, list(map(of_busy, arguments))):
            results.append(np.zeros(whole_shape, result.dtype))
            results[-1][busy] = result
        return results
