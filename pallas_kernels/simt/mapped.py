"""Host RAM that kernels read and write in place, while the host may do so too.

XLA knows nothing of these accesses. Whoever makes two of them must order them by a value that passes between.
"""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

_BY_NUMBER: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mapped:
    """An input of `launch`. For a GPU, `handle` is an array over the memory's first row; for a callback, a number.

    Do not use one that a program has returned. On a GPU, its handle is a copy of that row, which the host does not see.
    """

    handle: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})

    @classmethod
    def numbered(cls, memory: np.ndarray) -> "Mapped":
        """For the interpreter and the references. The caller keeps `memory` alive."""
        _BY_NUMBER[number := next(_NUMBERS)] = memory
        return cls(np.int32(number), memory.shape, memory.dtype)


def memory_of(handle: Any) -> np.ndarray:
    """Inside a callback."""
    return _BY_NUMBER[int(handle)]
