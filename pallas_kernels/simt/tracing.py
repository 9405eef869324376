"""A kernel body is traced once, to a jaxpr of scalars. `ptx` lowers that for a GPU, and `interpreter` runs it.

Beside JAX's own arithmetic and control flow, the jaxpr has one primitive of ours: a PTX instruction.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core

from pallas_kernels.simt.memory import Buffer, Stacked


class Address(NamedTuple):
    """An operand that points into a buffer: `buffer[index]`, moved on by `offset` elements."""

    buffer: Buffer
    at: Sequence[Any]
    offset: int = 0


class Pointer(NamedTuple):
    """What is known of an `Address` while tracing. The instruction takes an index for each of the `strides`."""

    buffers: tuple[int, ...]  # their numbers; several for a `Stacked`
    first_rows: tuple[int, ...]  # of each of those
    constant: int  # bytes, as are the strides
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Instruction:
    """In `text`, $0... are the results and then the operands. An `ordered` instruction is never moved or dropped."""

    text: str
    pointers: tuple[Pointer | None, ...]  # for each operand; None for a value
    results: tuple[np.dtype, ...]
    ordered: bool
    twin: Callable[..., Any] = field(repr=False)  # in NumPy. It takes the machine, and addresses as byte offsets.

    def operands[T](self, values: Sequence[T], address: Callable[[Pointer, list[T]], T]) -> list[T]:
        """From the equation's `values`, in which each pointer is its indices."""
        remaining = iter(values)
        return [
            address(pointer, [next(remaining) for _ in pointer.strides]) if pointer else next(remaining)
            for pointer in self.pointers
        ]


instruction_p = core.Primitive("simt_instruction")
instruction_p.multiple_results = True
_scalar = functools.cache(lambda dtype: jax.core.ShapedArray((), dtype))
instruction_p.def_abstract_eval(lambda *_, instruction: list(map(_scalar, instruction.results)))

_CONSTANT_TYPES: dict[type, Any] = {int: np.uint32, float: np.float32, bool: np.bool_}


def _split(operand: Any) -> tuple[Pointer | None, list[Any]]:
    """Into what is known now and what is traced."""
    if not isinstance(operand, Address):
        return None, [_CONSTANT_TYPES[type(operand)](operand) if type(operand) in _CONSTANT_TYPES else operand]
    whole = operand.buffer.viewed or operand.buffer
    stacked = whole.stacked or Stacked((whole,))
    assert len(stacked.parts) == 1 or not isinstance(operand.at[0], int), "the row of a `Stacked` must be traced"
    constant, strides, indices = operand.buffer.address(operand.at, operand.offset)
    numbers = tuple(part.number for part in stacked.parts)
    return Pointer(numbers, tuple(stacked.first_rows), constant, tuple(strides)), indices


def issue(
    text: str, twin: Callable[..., Any], operands: Sequence[Any], results: Sequence[np.dtype], *, ordered: bool = False
) -> list[Array]:
    """Add an `Instruction` to the body that is being traced."""
    split = list(map(_split, operands))
    instruction = Instruction(text, tuple(pointer for pointer, _ in split), tuple(results), ordered, twin)
    return instruction_p.bind(*(value for _, values in split for value in values), instruction=instruction)


def instructions_in(jaxpr: Any) -> Iterator[Instruction]:
    for equation in jaxpr.eqns:
        if equation.primitive is instruction_p:
            yield equation.params["instruction"]
        for inner in core.jaxprs_in_params(equation.params):
            yield from instructions_in(inner)


def evaluate[T](
    jaxpr: Any,
    arguments: Sequence[T],
    constant: Callable[[Any, np.dtype], T],
    apply: Callable[[Any, list[T]], Sequence[T]],
) -> list[T]:
    """Go through the equations in order. `apply` gives an equation's results from its operands."""
    values: dict[Any, T] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        values[variable] = constant(value, variable.aval.dtype)

    def read(atom: Any) -> T:
        dtype = atom.aval.dtype
        return constant(atom.val, dtype) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))
