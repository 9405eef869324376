"""Looking rows up in a large array in host RAM, without showing XLA how large it is.

XLA counts a program's arguments as device memory, and logs an error if they are more than the device has. So such an
array is passed as its first few rows, and a kernel reads on from their address.
"""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.simt import Implementation

VECTOR_BYTES = 16
_THREADS = 256


def rows_of_a_group(row_bytes: int) -> int:
    """The fewest rows that are whole vectors. The array's memory must go on to the end of its last group."""
    return VECTOR_BYTES // math.gcd(VECTOR_BYTES, row_bytes)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HostRows:
    """It is indexed like the array, with row numbers of any shape."""

    first_rows: Any
    implementation: Implementation = field(metadata={"static": True})

    def __getitem__(self, numbers: Array) -> Array:
        width, dtype, wanted = self.first_rows.shape[1], self.first_rows.dtype, numbers.reshape(-1).astype(jnp.int32)
        group = rows_of_a_group(width * dtype.itemsize)
        words = group * width * dtype.itemsize // 4

        def body(memory: SimpleNamespace) -> None:
            place, vector = simt.divide(simt.block_index() * _THREADS + simt.thread_index(), words // 4)
            exists = place < len(wanted)
            first = simt.load_one(memory.wanted, place, mask=exists) & -group
            groups = memory.rows.view((words,), np.dtype(np.uint32), first_row=0)
            values = simt.load(groups, first, 4 * vector, words=4, mask=exists)
            simt.store(memory.out, place, 4 * vector, values=values, mask=exists)

        groups = simt.launch(
            body,
            "host_rows",
            self.implementation,
            blocks=math.ceil(len(wanted) * words / 4 / _THREADS),
            threads=_THREADS,
            inputs={"rows": self.first_rows, "wanted": wanted},
            outputs={"out": jax.ShapeDtypeStruct((len(wanted), words), jnp.uint32)},
        ).out
        rows = lax.bitcast_convert_type(groups, dtype).reshape(len(wanted), group, width)
        return rows[jnp.arange(len(wanted)), wanted % group].reshape(*numbers.shape, width)
