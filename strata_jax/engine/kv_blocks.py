"""Where the K/V of past requests is: in batch slots, or on the host.

It stays in its slot when its request ends. A block of it goes to the host only when another text is about to overwrite
it, so a short request costs a long conversation a few blocks.
"""

from collections.abc import Collection
from dataclasses import dataclass

from strata_jax.runtime.model_runner import ModelRunner, RoleArrays


@dataclass(eq=False)
class Block:
    """`KV_BLOCK` positions of one text. One request writes it; later ones share it, or begin from a copy."""

    index: int  # its place in the text, and so in any slot
    on_host: RoleArrays | None = None  # only while no slot has it


class BlockTable:
    """Which block each slot has at each index."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._slots: list[dict[int, Block]] = [{} for _ in range(runner.plan.shape.slots)]
        self.copies = 0  # so far, of any kind

    def is_in(self, slot: int, block: Block) -> bool:
        return self._slots[slot].get(block.index) is block

    def _slots_with(self, block: Block) -> list[int]:
        return [slot for slot in range(len(self._slots)) if self.is_in(slot, block)]

    def must_save(self, slot: int, index: int, needed: Collection[Block]) -> bool:
        """Whether the slot has the only copy of a needed block there."""
        block = self._slots[slot].get(index)
        return block is not None and block in needed and self._slots_with(block) == [slot]

    def put(self, slot: int, block: Block, contents: Block | None, needed: Collection[Block]) -> None:
        """Give `block` its place in the slot, with the values of `contents`, which may be itself."""
        index, table, runner = block.index, self._slots[slot], self._runner
        if self.is_in(slot, block):
            return
        if self.must_save(slot, index, needed):
            table[index].on_host = runner.fetch(runner.read_block(slot, index))
            self.copies += 1
        replaced = table.pop(index, None)
        if contents is not None and contents is not replaced:
            values = contents.on_host or runner.read_block(self._slots_with(contents)[0], index)
            runner.write_block(slot, index, values)
            self.copies += 1
        table[index], block.on_host = block, None
