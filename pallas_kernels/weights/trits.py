"""Keeps eight words of two-bit codes in seven, where no code is 3.

Three codes (a, b, c) have 27 states, which fit two codes and one bit. The spare value 3 marks that c is 2:

    c < 2           a, b, bit c
    c = 2, a < 2    3, b, bit a
    c = 2, a = 2    b, 3, bit 0

All sixteen codes of a word are treated at once, and the same functions serve arrays and a kernel's registers.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array

STORED_WORDS = 7
_LOW_BITS = np.uint32(0x55555555)


def _squeeze(a: Array, b: Array, c: Array) -> tuple[Array, Array, Array]:
    c_is_two, a_is_two = c >> 1 & _LOW_BITS, a >> 1 & _LOW_BITS
    first, second = 3 * (c_is_two & ~a_is_two), 3 * (c_is_two & a_is_two)
    return a & ~second | b & second | first, b | second, (c | a & c_is_two) & _LOW_BITS


def _expand(a: Array, b: Array, bits: Array) -> list[Array]:
    first, second, bits = a & a >> 1 & _LOW_BITS, b & b >> 1 & _LOW_BITS, bits & _LOW_BITS
    marked = first | second
    return [a & ~(3 * marked) | bits & first | 2 * second, b & (a | ~(3 * second)), bits & ~first | 2 * marked]


def squeeze(words: Sequence[Array]) -> list[Array]:
    (*early, even), (*late, odd) = _squeeze(*words[2:5]), _squeeze(*words[5:])
    return [*words[:2], even | odd << 1, *early, *late]


def expand(words: Sequence[Array]) -> list[Array]:
    return [*words[:2], *_expand(words[3], words[4], words[2]), *_expand(words[5], words[6], words[2] >> 1)]
