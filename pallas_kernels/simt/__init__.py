"""Thread-level programming on Pallas Mosaic GPU.

A kernel body is ordinary JAX code in which every scalar belongs to one CUDA thread. What Pallas has no primitive for
(per-thread addresses, shuffles, packed halves, one `mma`) is a single PTX instruction with a NumPy twin, so the same
body also runs on a CPU. Every instruction exists on Ampere.
"""

from pallas_kernels.simt.instructions import (
    as_float,
    as_word,
    atomic_increment,
    barrier,
    block_index,
    copy_async,
    exp2,
    fma,
    half_fma,
    half_mul,
    half_sub,
    load,
    load_one,
    mma,
    pack_halves,
    permute_bytes,
    shuffle,
    shuffle_xor,
    store,
    thread_index,
    unpack_halves,
    wait_for_copies,
    warp_max,
)
from pallas_kernels.simt.launching import Implementation, launch
from pallas_kernels.simt.memory import Buffer
from pallas_kernels.simt.patterns import WARP, block_scan, block_sum, divide, lane_reduce, sigmoid, store_floats, when

__all__ = [
    "WARP",
    "Buffer",
    "Implementation",
    "as_float",
    "as_word",
    "atomic_increment",
    "barrier",
    "block_index",
    "block_scan",
    "block_sum",
    "copy_async",
    "divide",
    "exp2",
    "fma",
    "half_fma",
    "half_mul",
    "half_sub",
    "lane_reduce",
    "launch",
    "load",
    "load_one",
    "mma",
    "pack_halves",
    "permute_bytes",
    "shuffle",
    "shuffle_xor",
    "sigmoid",
    "store",
    "store_floats",
    "thread_index",
    "unpack_halves",
    "wait_for_copies",
    "warp_max",
    "when",
]
