"""The host's end of the mailboxes: it writes each step's inputs, reads its output, and keeps launches ahead."""

import time
from typing import NamedTuple

import numpy as np

from strata_jax.decoding.step import NO_USER_CODE
from strata_jax.placement import cuda
from strata_jax.runtime.attachments import Attachment
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.executors import Fused, Launched, Staged, StepFormat
from strata_jax.runtime.memory import Memory
from strata_jax.runtime.processes import is_ready
from strata_jax.runtime.resources import Resources
from strata_jax.runtime.shared_mailbox import SharedMailbox

MOST_PENDING = 32
_CHECK_SECONDS = 0.02  # between two looks at whether the device has stopped
_RELAXED_POLL_SECONDS = 3e-4


class StepProgram(NamedTuple):
    executor: Fused | Staged
    format: StepFormat
    attachment: Attachment | None


class StepQueue:
    """Steps are numbered from 1, and run in order. One that has not run by a pause, or has no rows, is dropped."""

    def __init__(self, largest: StepFormat, deployment: Deployment, memory: Memory) -> None:
        self.inbox = SharedMailbox(MOST_PENDING, largest.inputs.size)
        self.masks = SharedMailbox(largest.masks.slots, largest.masks.size)  # a constrained request has one step queued
        self.outbox = SharedMailbox(MOST_PENDING, largest.output.size)
        self._deployment, self._transfers, self._memory = deployment, deployment.transfers, memory
        self.token = deployment.beside_logits.call(Resources.new_token)  # ready once all launches have ended
        self._program: StepProgram | None = None  # of the launches since the last pause
        self._spare = 0  # steps that those can take beyond the ones already written
        self._written = self._resolved = 0  # the last step, and the last that has run or been dropped
        self._outputs: dict[int, np.ndarray] = {}
        self._without_masks: set[int] = set()  # steps that will wait for some

    def put(self, program: StepProgram, words: np.ndarray, *, needs_masks: bool = False) -> int:
        """Write a step's inputs, and return its number. `launch` must follow, and if it `needs_masks`, `post_masks`."""
        if program != self._program or self.inbox.expired or self.masks.expired:
            self._wait_for(self._written)
            self.pause()
        self._program = program
        self._written += 1
        words[0] = self._written
        self.inbox.post(words)
        self._spare -= 1
        if needs_masks:
            self._without_masks.add(self._written)
        return self._written

    def post_masks(self, number: int, words: np.ndarray) -> None:
        """Unless the step has been dropped meanwhile."""
        if number in self._without_masks:
            self._without_masks.remove(number)
            self.masks.post(words)

    def _send(self, program: StepProgram) -> None:
        attachment = program.attachment
        state = self._memory.state._replace(own_proposer=attachment.proposer_states if attachment else None)
        user = attachment.code if attachment else NO_USER_CODE
        state, self.token = program.executor.launch(Launched(state, self.token), program.format, user)
        self._memory.state = state._replace(own_proposer=None)
        if attachment:
            attachment.proposer_states = state.own_proposer

    def _flush(self) -> None:
        for resources in self._deployment.resources.values() if cuda.HOLDS_LAUNCHES_BACK else ():
            resources.ask(Resources.flush)

    def _is_idle(self) -> bool:
        return self._deployment.sampler.process.ask(is_ready, self.token)

    def _wait_for_launches(self) -> None:
        self._transfers.wait(self.token)

    def launch(self, *, ahead: bool) -> None:
        """Send the last step's program if none is waiting for it; and `ahead`, that of the step after it too."""
        assert self._program is not None
        while self._spare < ahead:
            self._send(self._program)
            self._spare += self._program.executor.steps_per_launch

    def _read_outputs(self) -> None:
        while (words := self.outbox.take()) is not None:
            if number := int(words[0]):  # 0 is a step that had no inputs
                self._outputs[number], self._resolved = words, number

    def _wait_for(self, number: int) -> None:
        # If a launch will next be waiting for the host, every microsecond here is the card's too.
        urgent = number == self._written and self._spare > 0
        next_check = time.monotonic() + _CHECK_SECONDS
        self._read_outputs()
        while self._resolved < number:
            self._flush()  # again and again, as XLA may launch from a thread of its own
            time.sleep(0 if urgent else _RELAXED_POLL_SECONDS)
            if time.monotonic() > next_check:
                self._transfers.check()
                if self._is_idle():
                    self._stop()
                next_check = time.monotonic() + _CHECK_SECONDS
            self._read_outputs()

    def take(self, number: int) -> np.ndarray | None:
        """Wait for a step's output. None if it was dropped."""
        self._wait_for(number)
        self._transfers.check()
        return self._outputs.pop(number, None)

    def _stop(self) -> None:
        self.inbox.close()
        self._wait_for_launches()
        self._read_outputs()
        self.drop_steps()

    def start_afresh(self) -> None:
        """After an error, which the token may carry."""
        self.token = self._deployment.beside_logits.call(Resources.new_token)
        self._transfers.wait((self._memory.state, self.token))  # and so for the launches before them

    def drop_steps(self) -> None:
        """Drop all steps whose output has not been read. No launch may be running."""
        self.inbox.clear()
        self.masks.clear()
        self._without_masks.clear()
        self.outbox.clear()
        self._program, self._spare, self._resolved = None, 0, self._written

    def pause(self) -> None:
        """Free the device for other work, within a step or two."""
        if self._without_masks:
            self.masks.close()  # that step then gives no token
        if self._program is not None and self._program.executor.steps_per_launch == 1:
            self._wait_for(self._written)  # their programs would run even without inputs
        if self._program is not None:
            self._stop()
