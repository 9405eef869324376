"""A mailbox that this process and its workers can all map."""

from pallas_kernels.mailbox import Mailbox, mailbox_shape
from strata_jax.placement.shared_array import SharedArray


class SharedMailbox(Mailbox):
    def __init__(self, depth: int, words: int) -> None:
        self._shared = SharedArray(mailbox_shape(depth, words))
        self.address = self._shared.address
        super().__init__(self._shared.memory)
