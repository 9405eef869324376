"""Makes a large card compute as one with fewer multiprocessors does. Its memory stays as fast."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

from strata_jax.errors import StrataError

RTX_5070 = 48

_THREADS = 1024  # of a block
_SETTLING_SECONDS = 0.02  # until every block has its place
_OCCUPY = """
__device__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void __launch_bounds__(1024, 2)
occupy(unsigned left_free, unsigned long long briefly, unsigned long long throughout) {
    unsigned multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    unsigned long long end = nanoseconds() + (multiprocessor < left_free ? briefly : throughout);
    while (nanoseconds() < end) __nanosleep(100000);
}
"""


@contextlib.contextmanager
def few_multiprocessors(count: int, seconds: float) -> Iterator[None]:
    """Sleeping blocks fill all others for so many seconds. What runs meanwhile must be compiled already."""
    try:
        import cupy
    except ImportError as error:
        raise StrataError("this case needs a GPU and CuPy: pip install cupy-cuda13x") from error
    card = cupy.cuda.Device().attributes
    blocks = card["MultiProcessorCount"] * (card["MaxThreadsPerMultiProcessor"] // _THREADS)
    arguments = np.uint32(count), np.uint64(1e9 * _SETTLING_SECONDS), np.uint64(1e9 * seconds)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.RawKernel(_OCCUPY, "occupy")((blocks,), (_THREADS,), arguments)
        time.sleep(5 * _SETTLING_SECONDS)
        yield
        if stream.done:
            raise StrataError(f"the work took over {seconds} s, after which it had the whole card")
        stream.synchronize()
