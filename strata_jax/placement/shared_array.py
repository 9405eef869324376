"""Memory that this process and those that it starts can all map."""

import math
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from strata_jax.memory_file import memory_file


class SharedAddress(NamedTuple):
    path: str
    shape: tuple[int, int]

    def open(self) -> np.ndarray:
        """Each call maps the memory anew, so that each device can register a mapping of its own."""
        with open(self.path, "r+b") as file:
            pages = mmap.mmap(file.fileno(), 0)
        return np.frombuffer(pages, np.int32).reshape(self.shape)


class SharedArray:
    """Of int32, which start as zeros."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.descriptor = memory_file()
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, 4 * math.prod(shape))
        self.address = SharedAddress(f"/proc/{os.getpid()}/fd/{self.descriptor}", shape)
        self.memory = self.address.open()
