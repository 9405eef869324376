"""Run a command as if the card had only so much memory, and report the most that it used, as the driver counts it.

    python -m experiments.ballast 12GiB strata-jax bench --model flash-next --cases small-card

This process takes the rest of the first card. No other process may allocate or free memory on it meanwhile.
"""

import subprocess
import sys
import time

from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions
from strata_jax.placement import cuda

_SAMPLE_SECONDS = 0.01
_GIB = 1 << 30


def run(room: int, command: list[str]) -> int:
    """Returns the command's exit status."""
    if not cuda.device_count():
        raise StrataError("there is no card")
    with cuda.all_but(0, room):
        before = least = cuda.memory(0)[0]
        with subprocess.Popen(command) as process:
            while process.poll() is None:
                least = min(least, cuda.memory(0)[0])
                time.sleep(_SAMPLE_SECONDS)
    print(f"of {before / _GIB:.3f} GiB that were free, the command used at most {(before - least) / _GIB:.3f}")
    return process.returncode


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        sizes = LoadOptions.of(vram_limit=sys.argv[1]).vram_limit
        assert sizes is not None
        sys.exit(run(sizes[0], sys.argv[2:]))
    except StrataError as error:
        sys.exit(f"error: {error}")
