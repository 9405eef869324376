"""Snapshots of past requests, so that a later one prefills only what is new.

They form a tree of prefixes, which is kept as its paths from the root. Paths share the snapshots before the point where
they part, and the blocks of K/V before it too.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from strata_jax.engine.kv_blocks import Block, BlockTable
from strata_jax.placement.workspace import KV_BLOCK
from strata_jax.runtime.model_runner import ModelRunner, RoleArrays
from strata_jax.text.branch_points import shared_length

SHORTEST = 16  # tokens; less is as quick to read again
NO_PROMPT = np.zeros(0, np.int32)  # for a request that is to match no other


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _blocks_for(tokens: int) -> int:
    return math.ceil(tokens / KV_BLOCK)


@dataclass(eq=False)
class Snapshot:
    """A slot's recurrent state at one position. The manual calls it a checkpoint."""

    tokens: np.ndarray  # those computed and the next one, which the draft head's last row includes
    state_position: int
    recurrent: RoleArrays
    nbytes: int
    branch_point: bool = False  # where requests have parted, or are expected to
    priority: int = 0

    @property
    def num_computed(self) -> int:
        return len(self.tokens) - 1


@dataclass(eq=False)
class Path:
    """Snapshots along one text, the shortest first, and the K/V that they need."""

    snapshots: list[Snapshot] = field(default_factory=list)
    prompt: np.ndarray = field(default_factory=lambda: NO_PROMPT)  # of its last request
    blocks: list[Block] = field(default_factory=list)
    start: int = 0  # the first position that its request writes
    prepared: int = 0  # how many of its blocks its request has been given in its slot

    @property
    def length(self) -> int:
        return self.snapshots[-1].num_computed if self.snapshots else 0

    @property
    def priority(self) -> int:
        return self.snapshots[-1].priority if self.snapshots else 0

    @property
    def ends(self) -> list[Snapshot]:
        """Where its next turn may start: the end of its prompt, and of the reply."""
        in_prompt = sum(each.num_computed < len(self.prompt) for each in self.snapshots)
        return self.snapshots[max(0, in_prompt - 1) :]


class _Match(NamedTuple):
    path: Path
    snapshots: list[Snapshot]  # up to the last that begins the prompt

    @property
    def length(self) -> int:
        return self.snapshots[-1].num_computed

    @property
    def blocks(self) -> list[Block]:
        return self.path.blocks[: _blocks_for(self.length)]

    @property
    def continued(self) -> Path | None:
        """A path that goes on from its prompt's end loses only a reply. One that is left earlier may yet return."""
        return self.path if self.snapshots[-1] in self.path.ends else None


class PrefixCache:
    """Evicts first the snapshots that a path has merely passed through, and then by GreedyDual.

    A request gives the snapshots that it will need next a priority: its length plus a floor, which rises to the
    priority of each one that is evicted. So a long chat outlives many short requests, though not for ever.
    """

    def __init__(self, runner: ModelRunner, memory: int) -> None:
        self._runner, self.memory = runner, memory
        self._current = [Path() for _ in range(runner.plan.shape.slots)]  # of each slot's latest request
        self._earlier: list[Path] = []
        self._table = BlockTable(runner)
        self._floor = 0
        self._on_device: Snapshot | None = None
        self.held_bytes = 0

    @property
    def _paths(self) -> list[Path]:
        return [*self._current, *self._earlier]

    def _blocks(self, *, without: Path | None = None) -> set[Block]:
        return {block for path in self._paths if path is not without for block in path.blocks}

    # Finding

    def _matches(self, prompt: np.ndarray) -> Iterator[_Match]:
        for path in self._paths:
            shared = shared_length(path.snapshots[-1].tokens, prompt) if path.snapshots else 0
            if snapshots := [each for each in path.snapshots if len(each.tokens) <= shared]:
                yield _Match(path, snapshots)

    def _best(self, prompt: np.ndarray) -> _Match | None:
        return max(self._matches(prompt), key=lambda match: match.length, default=None)

    def cached_tokens(self, prompt: np.ndarray) -> int:
        best = self._best(prompt)
        return best.length if best else 0

    def parting(self, prompt: np.ndarray) -> int:
        """The most tokens that `prompt` shares with an earlier prompt that it does not continue."""
        shared = ((shared_length(path.prompt, prompt), len(path.prompt)) for path in self._paths)
        return max((length for length, whole in shared if length <= whole - SHORTEST), default=0)

    def choose_slot(self, prompt: np.ndarray, length: int, free: Collection[int]) -> int:
        """For a request of `length` tokens: the slot with the fewest blocks to save, and then to load."""
        best = self._best(prompt)
        reused = best.blocks if best else []
        needed = self._blocks(without=best.continued if best else None)

        def cost(slot: int) -> tuple[int, int, int]:
            in_place = {block.index for block in reused if self._table.is_in(slot, block)}
            overwritten = set(range(_blocks_for(length))) - in_place
            saves = sum(self._table.must_save(slot, index, needed) for index in overwritten)
            return saves, len(overwritten), self._current[slot].priority

        return min(free, key=cost)

    # Restoring and saving

    def resume(self, slot: int, prompt: np.ndarray, *, cold: bool = False) -> Snapshot | None:
        """Begin the slot's next path at the best snapshot for `prompt`, or with `cold` at none. Nothing is copied."""
        best = None if cold else self._best(prompt)
        self._earlier.append(self._current[slot])
        self._current[slot] = Path(best.snapshots, prompt, best.blocks, best.length) if best else Path(prompt=prompt)
        if best and not best.continued:
            best.snapshots[-1].branch_point = True
        if best and best.continued in self._earlier:
            self._earlier.remove(best.path)
        self._renew(self._current[slot])
        self._trim()
        return best.snapshots[-1] if best else None

    def prepare(self, slot: int, length: int) -> bool:
        """Before the slot's request uses its first `length` positions: save what is there, and load what it reuses.

        Returns whether anything was copied, for which all requests have waited.
        """
        path, copies = self._current[slot], self._table.copies
        wanted = _blocks_for(min(length, self._runner.plan.shape.capacity))
        if path.prepared >= wanted:
            return False
        needed = self._blocks(without=path)
        for index in range(path.prepared, wanted):
            reused = path.blocks[index] if index < len(path.blocks) else None
            is_written = (index + 1) * KV_BLOCK > path.start
            block = Block(index) if is_written else path.blocks[index]
            self._table.put(slot, block, reused, needed)
            path.blocks[index : index + 1] = [block]
        path.prepared = wanted
        self._trim()
        return self._table.copies > copies

    def save(self, slot: int, tokens: Sequence[int], num_computed: int, state_position: int) -> None:
        path = self._current[slot]
        if num_computed < SHORTEST or num_computed <= path.length or not self.memory:
            return
        earlier, self._on_device = self._on_device, None
        if earlier:  # its copy to the host has had time to finish
            earlier.recurrent = self._runner.fetch(earlier.recurrent)
        known = np.array(tokens[: num_computed + 1], np.int32)
        recurrent = self._runner.snapshot_recurrent(slot)
        self._on_device = Snapshot(known, state_position, recurrent, _bytes((known, recurrent)))
        path.snapshots = [*path.snapshots, self._on_device]
        self._renew(path)
        self._trim()

    def expect_branch(self, slot: int) -> None:
        """Later requests are likely to part at or soon after the slot's last snapshot."""
        for snapshot in self._current[slot].snapshots[-1:]:
            snapshot.branch_point = True
        self._renew(self._current[slot])

    def forget(self, slot: int) -> None:
        self._current[slot] = Path()
        self._trim()

    def clear(self) -> None:
        self._current = [Path() for _ in self._current]
        self._earlier, self._on_device, self.held_bytes = [], None, 0

    # Evicting

    def _renew(self, path: Path) -> None:
        """Its first branch point ends the system prompt, and its last two lie around the user's last message."""
        branch_points = [each for each in path.snapshots if each.branch_point]
        for snapshot in (*branch_points[:1], *branch_points[-2:], *path.ends):
            snapshot.priority = max(snapshot.priority, self._floor + path.length)

    def _snapshots(self) -> list[Snapshot]:
        return list(dict.fromkeys(each for path in self._paths for each in path.snapshots))

    def _count_bytes(self) -> int:
        return sum(each.nbytes for each in self._snapshots()) + _bytes([each.on_host for each in self._blocks()])

    def _evict_one(self) -> None:
        ends = {each for path in self._paths for each in path.ends}
        passed = [each for each in self._snapshots() if not each.branch_point and each not in ends]
        victim = min(passed or self._snapshots(), key=lambda each: (each.priority, each.num_computed))
        if not passed:
            self._floor = max(self._floor, victim.priority)
        for path in self._paths:
            path.snapshots = [each for each in path.snapshots if each is not victim]
        if victim is self._on_device:
            self._on_device = None

    def _prune(self) -> None:
        """An earlier path keeps only the blocks of its snapshots, and nothing once another path has all of those."""
        holders = Counter(each for path in self._paths for each in path.snapshots)
        for path in self._earlier.copy():
            del path.blocks[_blocks_for(path.length) :]
            if not path.snapshots or holders[path.snapshots[-1]] > 1:
                self._earlier.remove(path)
                holders.subtract(path.snapshots)

    def _trim(self) -> None:
        self._prune()
        while (held := self._count_bytes()) > self.memory and self._snapshots():
            self._evict_one()
            self._prune()
        self.held_bytes = held
