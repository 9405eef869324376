"""Emits one PTX instruction into the Mosaic GPU kernel that is being traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.simt.memory import Buffer, Stacked

# Mosaic keeps a scalar in one register of each thread. Nothing requires the threads to agree on its value.
_PER_THREAD = plgpu.Layout.WG_SPLAT(())
_CONSTRAINTS = {"f": "f", "i": "r", "u": "r", "b": "b"}
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # jax 0.12 needs to be told


class Address(NamedTuple):
    """An operand that points into a buffer: `buffer[index]`, moved on by `offset` elements."""

    buffer: Buffer
    at: Sequence[Any]
    offset: int = 0


def _pointer(buffer: Buffer, strides: Sequence[int], operands: Sequence[Any]) -> ir.Value:
    """`operands` are the buffer's references and the indices. Sums are in 64 bits, as a pool of experts passes 4 GB."""
    wide, flags = ir.IntegerType.get_signless(64), llvm.IntegerOverflowFlags.none
    bases = [llvm.ptrtoint(wide, utils.memref_ptr(ref)) for ref in operands[: len(operands) - len(strides)]]
    indices = [each.registers.item() for each in operands[len(bases) :]]
    total = bases[0]
    for base, first_row in zip(bases[1:], buffer.stacked.first_rows[1:] if buffer.stacked else (), strict=True):
        is_earlier = llvm.icmp(llvm.ICmpPredicate.slt, indices[0], mgpu.c(first_row, indices[0].type))
        total = llvm.select(is_earlier, total, llvm.sub(base, mgpu.c(first_row * strides[0], wide), flags))
    for stride, index in zip(strides, indices, strict=True):
        total = llvm.add(total, llvm.mul(llvm.sext(wide, index), mgpu.c(stride, wide), flags), flags)
    return total


def emit(text: str, operands: Sequence[Any], results: Sequence[np.dtype], *, ordered: bool) -> list[jax.Array]:
    """In `text`, $0... are the results and then the operands. An `ordered` instruction is never moved or dropped."""
    arguments: list[Any] = []
    kinds: list[tuple[Any, ...]] = []
    plans: list[tuple[Buffer, list[int]] | None] = []
    constraints = ["=" + _CONSTRAINTS[dtype.kind] for dtype in results]
    for operand in operands:
        if isinstance(operand, Address):
            constant, strides, indices = operand.buffer.address(operand.at, operand.offset)
            # In the text, the constant is an immediate, and loads that differ only in it share their registers.
            text = text.replace(f"[${len(constraints)}]", f"[${len(constraints)}+{constant}]")
            refs = [each.ref for each in (operand.buffer.stacked or Stacked((operand.buffer,))).parts]
            assert len(refs) == 1 or not isinstance(operand.at[0], int), "the row of a `Stacked` must be traced"
            arguments.append((*refs, *indices))
            is_input = operand.buffer.space in ("input", "mapped")  # as far as Pallas knows
            ref_type = plgpu.RefType(**_READ_ONLY) if is_input else plgpu.RefType()
            kinds.append((*[ref_type] * len(refs), *[_PER_THREAD] * len(strides)))
            plans.append((operand.buffer, strides))
            constraints.append("l")
        else:
            arguments.append((operand,))
            kinds.append((_PER_THREAD,))
            plans.append(None)
            constraints.append(_CONSTRAINTS[operand.dtype.kind])

    def generate(_: Any, *groups: tuple[Any, ...]) -> list[mgpu.FragmentedArray] | None:
        values = [
            group[0].registers.item() if plan is None else _pointer(*plan, group)
            for group, plan in zip(groups, plans, strict=True)
        ]
        types = [utils.dtype_to_ir_type(dtype) for dtype in results]
        if len(types) == 1:
            outputs = [llvm.inline_asm(types[0], values, text, ",".join(constraints), has_side_effects=ordered)]
        else:
            packed_type = llvm.StructType.get_literal(types) if types else ir.Type.parse("!llvm.void")
            packed = llvm.inline_asm(packed_type, values, text, ",".join(constraints), has_side_effects=ordered)
            outputs = [llvm.extractvalue(each, packed, [i]) for i, each in enumerate(types)]
        return [
            mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))
            for value, dtype in zip(outputs, results, strict=True)
        ] or None

    returned = [plgpu.ShapeDtypeStruct((), dtype, layout=_PER_THREAD) for dtype in results] or None
    return plgpu.inline_mgpu(arg_types=kinds, return_type=returned)(generate)(*arguments) or []
