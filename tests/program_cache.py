"""Where the tests keep compiled programs between runs. A second run spends its time on tracing alone."""

import hashlib
import importlib.metadata
import platform
import shutil
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

ROOT = Path(__file__).parents[1] / ".jax_cache"
MOST_BYTES = 4 << 30  # the programs of code that has since changed pile up


def prepare(root=ROOT):
    """JAX keys an entry by its program and flags. The folder adds the versions and the CPU that the code is for."""
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib")]
    key = repr([versions, platform.machine(), __cpu_features__])
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:16]
    if sum(each.stat().st_size for each in root.rglob("*")) > MOST_BYTES:
        shutil.rmtree(root)
    root.mkdir(mode=0o700, exist_ok=True)  # whoever can write there can run code here
    folder.mkdir(exist_ok=True)
    return folder
