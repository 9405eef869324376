"""Where the tests keep compiled programs between runs. A second run spends its time on tracing alone."""

import contextlib
import hashlib
import importlib.metadata
import platform
import shutil
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

ROOT = Path(__file__).parents[1] / ".jax_cache"
MOST_BYTES = 4 << 30  # the programs of code that has since changed pile up


def _bytes_in(root):
    total = 0
    for each in root.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # another run may be writing here
            total += each.stat().st_size
    return total


def prepare(root=ROOT):
    """JAX keys an entry by its program and flags. The folder adds the versions and the CPU that the code is for."""
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib")]
    key = repr([versions, platform.machine(), __cpu_features__])
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:16]
    if _bytes_in(root) > MOST_BYTES:
        shutil.rmtree(root)
    root.mkdir(mode=0o700, exist_ok=True)  # whoever can write there can run code here
    # A worker process has a folder for its kind of device. A CPU's programs are the same as its parent's.
    (folder / "workers").mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "workers" / "cpu").symlink_to("..")
    return folder


def share_between_cpu_devices():
    """A program for one device is then compiled once, whichever it runs on. JAX itself does this only for GPUs."""
    from jax._src import cache_key  # not before `prepare` has named the folder, as JAX reads that when it is imported

    hash_options = cache_key._hash_serialized_compile_options

    def without_the_device(digest, options, strip_device_assignment=False):
        is_on_one_device = options.num_replicas == options.num_partitions == 1
        return hash_options(digest, options, strip_device_assignment or is_on_one_device)

    cache_key._hash_serialized_compile_options = without_the_device
