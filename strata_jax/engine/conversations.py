"""Checkpoints of past requests, so that the next turn reads only what is new."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from strata_jax.decoding import snapshots
from strata_jax.decoding.pipeline import Pipeline
from strata_jax.decoding.snapshots import Snapshot

_SHORTEST = 16  # tokens; less is as quick to read again
_PER_CONVERSATION = 6


@dataclass(eq=False)
class Checkpoint:
    tokens: np.ndarray  # those read and the next one, which the draft head's last entry includes
    settled: int
    recurrent: Snapshot

    @property
    def position(self) -> int:
        return len(self.tokens) - 1


@dataclass(eq=False)
class Conversation:
    """Checkpoints along one text, the shortest first. They share its K/V, which is in a slot or saved on the host."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    positional: Snapshot | None = None
    worth: int = 0

    @property
    def length(self) -> int:
        return self.checkpoints[-1].position if self.checkpoints else 0


class Conversations:
    """When memory runs out, the conversation with the least worth goes. That is its length plus the worth of the last
    one to go when it was last used, so a long chat outlives many short requests, though not for ever."""

    def __init__(self, pipeline: Pipeline, memory: int) -> None:
        self._pipeline, self._memory = pipeline, memory
        self._in_slot = [Conversation() for _ in range(pipeline.shape.slots)]
        self._saved: list[Conversation] = []
        self._floor = 0
        self._on_device: Checkpoint | None = None

    @property
    def held_bytes(self) -> int:
        every = [*self._in_slot, *self._saved]
        states = [(each.positional, [checkpoint.recurrent for checkpoint in each.checkpoints]) for each in every]
        return sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(states)}.values())

    def _best(self, prompt: Sequence[int]) -> tuple[Conversation, int] | None:
        """The conversation with the longest checkpoint that begins the prompt, and how many of its checkpoints do."""
        tokens = np.asarray(prompt, np.int32)
        matches = [
            (each, count)
            for each in (*self._in_slot, *self._saved)
            for count, checkpoint in enumerate(each.checkpoints, 1)
            if np.array_equal(checkpoint.tokens, tokens[: len(checkpoint.tokens)])
        ]
        return max(matches, key=lambda match: match[0].checkpoints[match[1] - 1].position, default=None)

    def choose_slot(self, prompt: Sequence[int], free: Collection[int]) -> int:
        """The slot that still holds this conversation, else the one whose loss matters least."""
        best = self._best(prompt)
        return min(
            free, key=lambda slot: (best is None or self._in_slot[slot] is not best[0], self._in_slot[slot].worth)
        )

    def _save(self, slot: int, conversation: Conversation) -> Snapshot:
        return conversation.positional or snapshots.take_positional(self._pipeline, slot, conversation.length)

    def resume(self, slot: int, prompt: Sequence[int]) -> tuple[int, int]:
        """Put the best checkpoint for `prompt` into the slot. Returns its position and how far it is settled."""
        best, old = self._best(prompt), self._in_slot[slot]
        source, kept = (best[0], best[0].checkpoints[: best[1]]) if best else (None, [])
        positional = None
        if source and source is not old:
            positional = source.positional or self._save(self._in_slot.index(source), source)
        # A conversation that goes on from past its middle is superseded. Any other may yet return.
        superseded = source if source and 2 * kept[-1].position >= source.length else None
        if superseded in self._saved:
            self._saved.remove(superseded)
        if (
            old.checkpoints
            and old is not superseded
            and snapshots.positional_bytes(self._pipeline, old.length) <= self._memory
        ):
            self._saved.append(Conversation(old.checkpoints, self._save(slot, old), old.worth))
        self._in_slot[slot] = new = Conversation(kept)
        new.worth = self._floor + new.length
        if kept:
            snapshots.restore(self._pipeline, slot, kept[-1].recurrent, positional)
        self._trim()
        return (new.length, kept[-1].settled) if kept else (0, 0)

    def checkpoint(self, slot: int, tokens: Sequence[int], position: int, settled: int) -> None:
        conversation = self._in_slot[slot]
        if position < _SHORTEST or position <= conversation.length or not self._memory:
            return
        if self._on_device:  # its copy to the host has had time to finish
            self._on_device.recurrent = jax.device_get(self._on_device.recurrent)
        recurrent = snapshots.take_recurrent(self._pipeline, slot)
        self._on_device = Checkpoint(np.array(tokens[: position + 1], np.int32), settled, recurrent)
        conversation.checkpoints = [*conversation.checkpoints, self._on_device][-_PER_CONVERSATION:]
        conversation.worth = self._floor + position
        self._trim()

    def forget(self, slot: int) -> None:
        self._in_slot[slot] = Conversation()

    def _trim(self) -> None:
        while self.held_bytes > self._memory:
            victim = min(
                (each for each in (*self._saved, *self._in_slot) if each.checkpoints), key=lambda each: each.worth
            )
            victim.checkpoints = victim.checkpoints[1:]
            if not victim.checkpoints:
                self._floor = max(self._floor, victim.worth)
                self._saved = [each for each in self._saved if each is not victim]
