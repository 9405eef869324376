"""Lowers a traced kernel body into the Mosaic GPU kernel that Pallas is building.

Pallas could lower each instruction itself, but would have to trace the body again, and takes twice as long.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from pallas_kernels.simt.memory import Buffer
from pallas_kernels.simt.tracing import Instruction, Pointer, evaluate, instructions_in

_CONSTRAINTS = {"f": "f", "i": "r", "u": "r", "b": "b"}
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # jax 0.12 needs to be told

_ON_INTEGERS: dict[str, Callable[..., ir.Value]] = {  # most of a kernel, and quicker to emit than through arrays
    "add": arith.addi,
    "mul": arith.muli,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "shift_left": arith.shli,
    "shift_right_arithmetic": arith.shrsi,
    "shift_right_logical": arith.shrui,
}
_ON_ARRAYS: dict[str, Callable[..., mgpu.FragmentedArray]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(mgpu.FragmentedArray, name) for name in ("max", "min", "abs", "rsqrt")},
    "div": lambda a, b: a / b if a.is_signed is None else a.trunc_div(b),
    "rem": operator.mod,
    "not": operator.invert,
}


def _as_array(value: ir.Value, dtype: np.dtype) -> mgpu.FragmentedArray:
    """Mosaic keeps a scalar in one register of each thread. Nothing requires the threads to agree on its value."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))


class _Emitter:
    def __init__(self, refs: Mapping[int, ir.Value]) -> None:
        """`refs` are the buffers, by number."""
        self._wide = ir.IntegerType.get_signless(64)
        self._bases = {number: llvm.ptrtoint(self._wide, utils.memref_ptr(ref)) for number, ref in refs.items()}
        self._beginning = ir.InsertionPoint(mgpu.c(0, self._wide).owner)
        self._constants: dict[tuple[bytes, np.dtype], ir.Value] = {}

    def _constant(self, value: Any, dtype: Any) -> ir.Value:
        """Each is made once, where all branches can see it."""
        number = np.asarray(value, dtype)
        if (key := (number.tobytes(), number.dtype)) not in self._constants:
            with self._beginning:
                self._constants[key] = mgpu.c(number.item(), utils.dtype_to_ir_type(number.dtype))
        return self._constants[key]

    def run(self, jaxpr: Any, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        return evaluate(jaxpr, arguments, self._constant, self._apply)

    def _apply(self, equation: Any, operands: list[ir.Value]) -> Sequence[ir.Value]:
        name, params = equation.primitive.name, equation.params
        dtypes = [atom.aval.dtype for atom in equation.invars]
        match name:
            case "simt_instruction":
                return self._instruction(params["instruction"], operands, dtypes)
            case "jit":
                return self.run(params["jaxpr"], operands)
            case "cond":
                return self._branch(params["branches"], operands[0], operands[1:], equation.outvars)
            case "scan":
                fixed = len(operands) - len(equation.outvars)
                repeat = mgpu.fori(self._constant(params["length"], np.int32), operands[fixed:])
                return repeat(lambda _, carry: self.run(params["jaxpr"], operands[:fixed] + carry)).results
            case "while":
                return self._loop(params, operands)
            case "bitcast_convert_type":
                return [arith.bitcast(utils.dtype_to_ir_type(params["new_dtype"]), operands[0])]
            case "convert_element_type":
                new = params["new_dtype"]
                array = _as_array(operands[0], dtypes[0])
                return [array.astype(utils.dtype_to_ir_type(new), is_signed=utils.is_signed(new)).registers.item()]
            case "select_n":
                which, no, yes = operands
                return [arith.select(which, yes, no)]
            case _ if name in _ON_INTEGERS and dtypes[0].kind in "iub":
                return [_ON_INTEGERS[name](*operands)]
        return [_ON_ARRAYS[name](*map(_as_array, operands, dtypes)).registers.item()]

    def _branch(
        self, branches: Sequence[Any], index: ir.Value, operands: list[ir.Value], results: Sequence[Any]
    ) -> list[ir.Value]:
        is_taken = arith.cmpi(arith.CmpIPredicate.ne, index, mgpu.c(0, index.type))
        types = [utils.dtype_to_ir_type(each.aval.dtype) for each in results]
        op: Any = scf.IfOp(is_taken, types, has_else=True)  # type: ignore[call-arg]
        for branch, block in zip(branches, (op.else_block, op.then_block), strict=True):
            with ir.InsertionPoint(block):
                scf.yield_(self.run(branch, operands))
        return list(op.results)

    def _loop(self, params: Mapping[str, Any], operands: list[ir.Value]) -> list[ir.Value]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        types = [each.type for each in operands[second:]]
        op = scf.WhileOp(types, operands[second:])
        test, body = op.before.blocks.append(*types), op.after.blocks.append(*types)
        with ir.InsertionPoint(test):
            [goes_on] = self.run(params["cond_jaxpr"], [*operands[:first], *test.arguments])
            scf.condition(goes_on, test.arguments)
        with ir.InsertionPoint(body):
            scf.yield_(self.run(params["body_jaxpr"], [*operands[first:second], *body.arguments]))
        return list(op.results)

    def _address(self, pointer: Pointer, indices: list[ir.Value]) -> ir.Value:
        """Without its constant. Sums are in 64 bits, as a pool of experts passes 4 GB."""
        flags = llvm.IntegerOverflowFlags.none
        total, *later = (self._bases[number] for number in pointer.buffers)
        for base, first_row in zip(later, pointer.first_rows[1:], strict=True):
            is_earlier = llvm.icmp(llvm.ICmpPredicate.slt, indices[0], self._constant(first_row, np.int32))
            row_zero = llvm.sub(base, self._constant(first_row * pointer.strides[0], np.int64), flags)
            total = llvm.select(is_earlier, total, row_zero)
        for stride, index in zip(pointer.strides, indices, strict=True):
            offset = llvm.mul(llvm.sext(self._wide, index), self._constant(stride, np.int64), flags)
            total = llvm.add(total, offset, flags)
        return total

    def _instruction(self, instruction: Instruction, values: list[ir.Value], dtypes: list[np.dtype]) -> list[ir.Value]:
        text, results = instruction.text, instruction.results
        for number, pointer in enumerate(instruction.pointers, len(results)):
            if pointer:  # as an immediate, so that loads that differ only in it share their registers
                text = text.replace(f"[${number}]", f"[${number}+{pointer.constant}]")
        taken = instruction.operands([_CONSTRAINTS[dtype.kind] for dtype in dtypes], lambda *_: "l")
        constraints = ",".join(["=" + _CONSTRAINTS[dtype.kind] for dtype in results] + taken)
        operands = instruction.operands(values, self._address)

        def assembled(result: ir.Type) -> ir.Value:
            return llvm.inline_asm(result, operands, text, constraints, has_side_effects=instruction.ordered)

        types = list(map(utils.dtype_to_ir_type, results))
        if len(types) == 1:
            return [assembled(types[0])]
        packed = assembled(llvm.StructType.get_literal(types) if types else ir.Type.parse("!llvm.void"))
        return [llvm.extractvalue(each, packed, [i]) for i, each in enumerate(types)]


def emit(jaxpr: Any, buffers: Sequence[Buffer], refs: Sequence[Any]) -> None:
    """Inside a Pallas kernel, whose `refs` are those of the `buffers`."""
    pointers = (pointer for instruction in instructions_in(jaxpr) for pointer in instruction.pointers if pointer)
    used = sorted({number for pointer in pointers for number in pointer.buffers})
    is_input = [buffers[number].space in ("input", "mapped") for number in used]  # as far as Pallas knows

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType(**_READ_ONLY) if each else plgpu.RefType() for each in is_input])
    def whole_body(_: Any, *memories: ir.Value) -> None:
        _Emitter(dict(zip(used, memories, strict=True))).run(jaxpr, [])

    whole_body(*(refs[number] for number in used))
