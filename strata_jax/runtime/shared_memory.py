"""Memory that this process and its workers can all map."""

import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from pallas_kernels.mailbox import Mailbox, mailbox_shape
from strata_jax.memory_file import memory_file


class MailboxAddress(NamedTuple):
    path: str
    shape: tuple[int, int]

    def open(self) -> Mailbox:
        """Each call maps the memory anew, so that each device can register a mapping of its own."""
        with open(self.path, "r+b") as file:
            pages = mmap.mmap(file.fileno(), 0)
        return Mailbox(np.frombuffer(pages, np.int32).reshape(self.shape))


class SharedMailbox(Mailbox):
    def __init__(self, depth: int, words: int) -> None:
        rows, width = mailbox_shape(depth, words)
        descriptor = memory_file()
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, 4 * rows * width)
        self.address = MailboxAddress(f"/proc/{os.getpid()}/fd/{descriptor}", (rows, width))
        super().__init__(self.address.open().memory)
