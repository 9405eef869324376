"""Memory that this process and its workers can all map."""

import math
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from pallas_kernels.mailbox import Mailbox, mailbox_shape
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
        descriptor = memory_file()
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, 4 * math.prod(shape))
        self.address = SharedAddress(f"/proc/{os.getpid()}/fd/{descriptor}", shape)
        self.memory = self.address.open()


class SharedMailbox(Mailbox):
    def __init__(self, depth: int, words: int) -> None:
        self._shared = SharedArray(mailbox_shape(depth, words))
        self.address = self._shared.address
        super().__init__(self._shared.memory)
