"""Snapshots of past requests, so that a later one prefills only what is new.

They form a tree of prefixes, which is kept as its paths from the root. Paths share the snapshots before the point where
they part, and each has one copy of the K/V that all of its snapshots need.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from strata_jax.runtime.model_runner import ModelRunner, RoleArrays
from strata_jax.text.branch_points import shared_length

SHORTEST = 16  # tokens; less is as quick to read again
NO_PROMPT = np.zeros(0, np.int32)  # for a request that is to match no other


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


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
    """Snapshots along one text, the shortest first. Its K/V is in a slot, or saved on the host."""

    snapshots: list[Snapshot] = field(default_factory=list)
    prompt: np.ndarray = field(default_factory=lambda: NO_PROMPT)  # of its last request
    positional: RoleArrays | None = None
    positional_bytes: int = 0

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


class PrefixCache:
    """Evicts first the snapshots that a path has merely passed through, and then by GreedyDual.

    A request gives the snapshots that it will need next a priority: its length plus a floor, which rises to the
    priority of each one that is evicted. So a long chat outlives many short requests, though not for ever.
    """

    def __init__(self, runner: ModelRunner, memory: int) -> None:
        self._runner, self.memory = runner, memory
        self._in_slot = [Path() for _ in range(runner.plan.shape.slots)]
        self._saved: list[Path] = []
        self._floor = 0
        self._on_device: Snapshot | None = None
        self.held_bytes = 0

    @property
    def _paths(self) -> list[Path]:
        return [*self._in_slot, *self._saved]

    # Finding

    def _matches(self, prompt: np.ndarray) -> Iterator[_Match]:
        for path in self._paths:
            shared = shared_length(path.snapshots[-1].tokens, prompt) if path.snapshots else 0
            if snapshots := [each for each in path.snapshots if len(each.tokens) <= shared]:
                yield _Match(path, snapshots)

    def _best(self, prompt: np.ndarray) -> _Match | None:
        return max(self._matches(prompt), key=lambda match: match.snapshots[-1].num_computed, default=None)

    def cached_tokens(self, prompt: np.ndarray) -> int:
        best = self._best(prompt)
        return best.snapshots[-1].num_computed if best else 0

    def parting(self, prompt: np.ndarray) -> int:
        """The most tokens that `prompt` shares with an earlier prompt that it does not continue."""
        shared = ((shared_length(path.prompt, prompt), len(path.prompt)) for path in self._paths)
        return max((length for length, whole in shared if length <= whole - SHORTEST), default=0)

    def choose_slot(self, prompt: np.ndarray, free: Collection[int]) -> int:
        """The slot that still holds this conversation, else the one whose loss matters least."""
        best = self._best(prompt)
        wanted = best and best.path
        return min(free, key=lambda slot: (self._in_slot[slot] is not wanted, self._in_slot[slot].priority))

    # Restoring and saving

    def _positional(self, path: Path, tokens: int) -> RoleArrays:
        """Every stream waits for a copy out of a slot, so it takes no more than the `tokens` that are needed."""
        return path.positional or self._runner.snapshot_positional(self._in_slot.index(path), tokens)

    def resume(self, slot: int, prompt: np.ndarray, *, cold: bool = False) -> Snapshot | None:
        """Put the best snapshot for `prompt` into the slot, or with `cold` none, and save the path that was there."""
        old = self._in_slot[slot]
        best = None if cold else self._best(prompt)
        source, kept = best or (None, [])
        positional = self._positional(source, kept[-1].num_computed) if source and source is not old else None
        # A path that goes on from its prompt's end loses only a reply. One that is left earlier may yet return.
        continued = source if source and kept[-1] in source.ends else None
        if source and not continued:
            kept[-1].branch_point = True
        if continued in self._saved:
            self._saved.remove(continued)
        if old.snapshots and old is not continued and self._runner.positional_bytes(old.length) <= self.memory:
            saved = self._positional(old, old.length)
            self._saved.append(Path(old.snapshots, old.prompt, saved, _bytes(saved)))
        self._in_slot[slot] = Path(kept, prompt)
        self._renew(self._in_slot[slot])
        if kept:
            self._runner.restore(slot, kept[-1].recurrent, positional)
        self._trim()
        return kept[-1] if kept else None

    def save(self, slot: int, tokens: Sequence[int], num_computed: int, state_position: int) -> None:
        path = self._in_slot[slot]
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
        for snapshot in self._in_slot[slot].snapshots[-1:]:
            snapshot.branch_point = True
        self._renew(self._in_slot[slot])

    def forget(self, slot: int) -> None:
        self._in_slot[slot] = Path()
        self._trim()

    def clear(self) -> None:
        self._in_slot = [Path() for _ in self._in_slot]
        self._saved, self._on_device, self.held_bytes = [], None, 0

    # Evicting

    def _renew(self, path: Path) -> None:
        """Its first branch point ends the system prompt, and its last two lie around the user's last message."""
        branch_points = [each for each in path.snapshots if each.branch_point]
        for snapshot in (*branch_points[:1], *branch_points[-2:], *path.ends):
            snapshot.priority = max(snapshot.priority, self._floor + path.length)

    def _snapshots(self) -> list[Snapshot]:
        return list(dict.fromkeys(each for path in self._paths for each in path.snapshots))

    def _count_bytes(self) -> int:
        return sum(each.nbytes for each in self._snapshots()) + sum(path.positional_bytes for path in self._saved)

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

    def _drop_covered_paths(self) -> None:
        """A saved path needs no K/V of its own once another has all its snapshots."""
        holders = Counter(each for path in self._paths for each in path.snapshots)
        for path in self._saved.copy():
            if not path.snapshots or holders[path.snapshots[-1]] > 1:
                self._saved.remove(path)
                holders.subtract(path.snapshots)

    def _trim(self) -> None:
        self._drop_covered_paths()
        while (held := self._count_bytes()) > self.memory:
            self._evict_one()
            self._drop_covered_paths()
        self.held_bytes = held
