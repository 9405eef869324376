"""Snapshots of past requests, so that a later one prefills only what is new.

They form a tree of prefixes, which is kept as its paths from the root. Paths share the snapshots before the point where
they part, and the pages before it too.
"""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from strata_jax.conversations.pages import Keys, Page, PagePool
from strata_jax.runtime.work import Saved
from strata_jax.text.branch_points import shared_length

SHORTEST = 16  # tokens; less is as quick to read again


class CacheLimits(NamedTuple):
    page_size: int  # in positions
    page_bytes: int
    snapshot_bytes: int
    memory: int  # bytes of RAM for both
    idle_frames: int  # that conversations may keep while others run
    conversations: int  # the latest so many can always go on


@dataclass(eq=False)
class Snapshot:
    """A sequence at one position: its recurrent state, and the pages before it."""

    key: bytes
    num_computed: int
    state_position: int
    pages: list[Page]
    recurrent_state: Saved = field(default_factory=Saved)
    branch_point: bool = False  # where requests have parted, or are expected to
    priority: int = 0


@dataclass(eq=False)
class Path:
    """Snapshots along one text, the shortest first."""

    scope: str
    prompt: np.ndarray  # of its last request
    snapshots: list[Snapshot]
    running: bool = True

    @property
    def length(self) -> int:
        return self.snapshots[-1].num_computed if self.snapshots else 0

    @property
    def ends(self) -> list[Snapshot]:
        """Where its next turn may start: the end of its prompt, and of the reply."""
        in_prompt = sum(each.num_computed < len(self.prompt) for each in self.snapshots)
        return self.snapshots[max(0, in_prompt - 1) :]


class Match(NamedTuple):
    path: Path
    snapshots: list[Snapshot]  # up to the last that begins the prompt


class PrefixCache:
    """Evicts first the snapshots that a path has merely passed through, and then by GreedyDual.

    A request gives the snapshots that it will need next a priority: its length plus a floor, which rises to the
    priority of each one that is evicted. So a long chat outlives many short requests, though not for ever.
    """

    def __init__(self, pool: PagePool, limits: CacheLimits) -> None:
        self._pool, self._limits = pool, limits
        self._paths: list[Path] = []  # the least recently used first
        self._snapshots: list[Snapshot] = []  # all that hold pages
        self._floor = 0

    @property
    def held_bytes(self) -> int:
        return len(self._snapshots) * self._limits.snapshot_bytes + len(self._pool.in_ram) * self._limits.page_bytes

    # Finding

    def _matches(self, keys: Keys, length: int) -> Iterator[Match]:
        def differs(snapshot: Snapshot) -> bool:
            return snapshot.num_computed >= length or keys.up_to(snapshot.num_computed) != snapshot.key

        for path in self._paths:
            if count := bisect.bisect_left(path.snapshots, True, key=differs):
                yield Match(path, path.snapshots[:count])

    def best(self, keys: Keys, length: int) -> Match | None:
        """For a prompt of that length."""
        return max(self._matches(keys, length), key=lambda match: match.snapshots[-1].num_computed, default=None)

    def parting(self, scope: str, prompt: np.ndarray) -> int:
        """The most tokens that `prompt` shares with an earlier prompt that it does not continue."""
        shared = ((shared_length(path.prompt, prompt), len(path.prompt)) for path in self._paths if path.scope == scope)
        return max((length for length, whole in shared if length <= whole - SHORTEST), default=0)

    # A request's path

    def begin(self, scope: str, prompt: np.ndarray, match: Match | None) -> Path:
        path = Path(scope, prompt, match.snapshots if match else [])
        self._paths.append(path)
        if match and match.snapshots[-1] not in match.path.ends:  # a path that is left earlier may yet return
            match.snapshots[-1].branch_point = True
        elif match and not match.path.running:  # one that goes on from its prompt's end loses only a reply
            self._paths.remove(match.path)
        self._renew(path)
        return path

    def save(self, path: Path, keys: Keys, pages: Sequence[Page], position: int, state_position: int) -> Saved | None:
        """Make a snapshot, if it is worth one. Returns the room for its recurrent state."""
        if position < SHORTEST or position <= path.length:
            return None
        size, held = self._limits.page_size, list(pages[: math.ceil(position / self._limits.page_size)])
        for number, page in enumerate(held):
            page.filled = max(page.filled, min(size, position - number * size))
            if page.filled == size and page.key is None:
                held[number] = self._pool.seal(page, keys.up_to((number + 1) * size))
        self._pool.hold(held)
        self._snapshots.append(Snapshot(keys.up_to(position), position, state_position, held))
        path.snapshots = [*path.snapshots, self._snapshots[-1]]
        self._renew(path)
        return path.snapshots[-1].recurrent_state

    def expect_branch(self, path: Path) -> None:
        """Later requests are likely to part at or soon after its last snapshot."""
        for snapshot in path.snapshots[-1:]:
            snapshot.branch_point = True
        self._renew(path)

    def end(self, path: Path) -> None:
        path.running = False
        self._paths.remove(path)
        self._paths.append(path)

    # Evicting

    def _renew(self, path: Path) -> None:
        """Its first branch point ends the system prompt, and its last two lie around the user's last message."""
        branch_points = [each for each in path.snapshots if each.branch_point]
        for snapshot in (*branch_points[:1], *branch_points[-2:], *path.ends):
            snapshot.priority = max(snapshot.priority, self._floor + path.length)

    def _next_turns(self) -> set[Snapshot]:
        latest = sorted(self._paths, key=lambda path: path.running)[-self._limits.conversations :]
        return {snapshot for path in latest for snapshot in path.ends}

    def _drop(self, victims: Collection[Snapshot]) -> None:
        """Also the paths that are left with nothing of their own, and the snapshots that are left without a path."""
        for path in self._paths:
            path.snapshots = [each for each in path.snapshots if each not in victims]
        holders = Counter(each for path in self._paths for each in path.snapshots)
        for path in self._paths.copy():
            if not path.running and (not path.snapshots or holders[path.snapshots[-1]] > 1):
                self._paths.remove(path)
                holders.subtract(path.snapshots)
        for snapshot in self._snapshots:
            if not holders[snapshot]:
                self._pool.release(snapshot.pages)
        self._snapshots = [each for each in self._snapshots if holders[each]]

    def forget(self, unsaved: Collection[Saved]) -> None:
        self._drop([each for each in self._snapshots if each.recurrent_state in unsaved])

    def _victim(self) -> Snapshot | None:
        """A next turn loses its start only if running requests have pushed its pages off the devices."""
        spared, ends = self._next_turns(), {each for path in self._paths for each in path.ends}
        others = [each for each in self._snapshots if each not in spared]
        passed = [each for each in others if not each.branch_point and each not in ends]
        pushed_off = [each for each in spared if any(page.frame is None for page in each.pages)]
        victim = min(passed or others or pushed_off, key=lambda each: (each.priority, each.num_computed), default=None)
        if victim and not passed:
            self._floor = max(self._floor, victim.priority)
        return victim

    def shed_idle_pages(self) -> None:
        """Past their limit, idle pages go to RAM down to half of it, so that the experts really gain."""
        pool, limits = self._pool, self._limits
        if len(pool.idle) <= limits.idle_frames:
            return
        next_turns = self._next_turns()
        spared = {page for snapshot in next_turns for page in snapshot.pages}
        room = limits.memory - len(next_turns) * limits.snapshot_bytes
        room -= limits.page_bytes * sum(page.frame is None for page in spared)
        for page in list(pool.idle):
            if len(pool.idle) > limits.idle_frames // 2 and (page not in spared or room >= limits.page_bytes):
                room -= limits.page_bytes * (page in spared)
                pool.displace(page)

    def trim(self) -> None:
        self._drop(())
        while (excess := self.held_bytes - self._limits.memory) > 0:
            self._pool.drop_spare_copies(math.ceil(excess / max(1, self._limits.page_bytes)))
            if self.held_bytes <= self._limits.memory or not (victim := self._victim()):
                return
            self._drop([victim])
