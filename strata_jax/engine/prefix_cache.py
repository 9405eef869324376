"""Snapshots of past requests, so that the next turn prefills only what is new."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from strata_jax.runtime.model_runner import ModelRunner, RoleArrays

_SHORTEST = 16  # tokens; less is as quick to read again
_PER_CONVERSATION = 6


@dataclass(eq=False)
class Snapshot:
    """A slot's recurrent state at one position. The manual calls it a checkpoint."""

    tokens: np.ndarray  # those computed and the next one, which the draft head's last row includes
    state_position: int
    recurrent: RoleArrays

    @property
    def num_computed(self) -> int:
        return len(self.tokens) - 1


@dataclass(eq=False)
class Conversation:
    """Snapshots along one text, the shortest first. They share its K/V, which is in a slot or saved on the host."""

    snapshots: list[Snapshot] = field(default_factory=list)
    positional: RoleArrays | None = None
    priority: int = 0

    @property
    def length(self) -> int:
        return self.snapshots[-1].num_computed if self.snapshots else 0


class _Match(NamedTuple):
    conversation: Conversation
    snapshots: list[Snapshot]  # up to the last that begins the prompt


class PrefixCache:
    """Evicts by GreedyDual. A conversation's priority is its length plus a floor, which rises to the priority of each
    one that is evicted. So a long chat outlives many short requests, though not for ever."""

    def __init__(self, runner: ModelRunner, memory: int) -> None:
        self._runner, self.memory = runner, memory
        self._in_slot = [Conversation() for _ in range(runner.plan.shape.slots)]
        self._saved: list[Conversation] = []
        self._floor = 0
        self._on_device: Snapshot | None = None
        self.held_bytes = 0

    def _best(self, prompt: np.ndarray) -> _Match | None:
        matches = [
            _Match(conversation, conversation.snapshots[:count])
            for conversation in (*self._in_slot, *self._saved)
            for count, snapshot in enumerate(conversation.snapshots, 1)
            if np.array_equal(snapshot.tokens, prompt[: len(snapshot.tokens)])
        ]
        return max(matches, key=lambda match: match.snapshots[-1].num_computed, default=None)

    def cached_tokens(self, prompt: np.ndarray) -> int:
        best = self._best(prompt)
        return best.snapshots[-1].num_computed if best else 0

    def choose_slot(self, prompt: np.ndarray, free: Collection[int]) -> int:
        """The slot that still holds this conversation, else the one whose loss matters least."""
        best = self._best(prompt)
        wanted = best and best.conversation
        return min(free, key=lambda slot: (self._in_slot[slot] is not wanted, self._in_slot[slot].priority))

    def _positional(self, conversation: Conversation) -> RoleArrays:
        return conversation.positional or self._runner.snapshot_positional(
            self._in_slot.index(conversation), conversation.length
        )

    def resume(self, slot: int, prompt: np.ndarray) -> Snapshot | None:
        """Put the best snapshot for `prompt` into the slot, and save the conversation that was there."""
        old = self._in_slot[slot]
        source, kept = self._best(prompt) or (None, [])
        positional = self._positional(source) if source and source is not old else None
        # A conversation that goes on from past its middle is superseded. Any other may yet return.
        superseded = source if source and 2 * kept[-1].num_computed >= source.length else None
        if superseded in self._saved:
            self._saved.remove(superseded)
        if old.snapshots and old is not superseded and self._runner.positional_bytes(old.length) <= self.memory:
            self._saved.append(Conversation(old.snapshots, self._positional(old), old.priority))
        self._in_slot[slot] = new = Conversation(kept)
        new.priority = self._floor + new.length
        if kept:
            self._runner.restore(slot, kept[-1].recurrent, positional)
        self._trim()
        return kept[-1] if kept else None

    def save(self, slot: int, tokens: Sequence[int], num_computed: int, state_position: int) -> None:
        conversation = self._in_slot[slot]
        if num_computed < _SHORTEST or num_computed <= conversation.length or not self.memory:
            return
        earlier, self._on_device = self._on_device, None
        if earlier:  # its copy to the host has had time to finish
            earlier.recurrent = self._runner.fetch(earlier.recurrent)
        recurrent = self._runner.snapshot_recurrent(slot)
        self._on_device = Snapshot(np.array(tokens[: num_computed + 1], np.int32), state_position, recurrent)
        conversation.snapshots = [*conversation.snapshots, self._on_device][-_PER_CONVERSATION:]
        conversation.priority = self._floor + num_computed
        self._trim()

    def forget(self, slot: int) -> None:
        self._in_slot[slot] = Conversation()
        self._trim()

    def clear(self) -> None:
        self._in_slot = [Conversation() for _ in self._in_slot]
        self._saved, self._on_device, self.held_bytes = [], None, 0

    def _count_bytes(self) -> int:
        """Conversations that part from one another share their first snapshots."""
        held = [
            (conversation.positional, [snapshot.recurrent for snapshot in conversation.snapshots])
            for conversation in (*self._in_slot, *self._saved)
        ]
        return sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(held)}.values())

    def _trim(self) -> None:
        while (held := self._count_bytes()) > self.memory:
            candidates = (each for each in (*self._saved, *self._in_slot) if each.snapshots)
            victim = min(candidates, key=lambda each: each.priority)
            victim.snapshots = victim.snapshots[1:]
            if not victim.snapshots:
                self._floor = max(self._floor, victim.priority)
                self._saved = [each for each in self._saved if each is not victim]
        self.held_bytes = held
