"""Requests that need a batch slot but make no reply. generation.py has the one that does."""

import numbers
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from strata_jax.conversations.pages import Keys, Page
from strata_jax.conversations.prefix_cache import Path
from strata_jax.conversations.restoring import Restore
from strata_jax.engine.observations import Observations
from strata_jax.engine.results import EndReason, Event, Finished, Score
from strata_jax.errors import StrataError
from strata_jax.runtime.work import Chunk, Output, Pass
from strata_jax.text.pictures import PlacedPicture, Prompt

if TYPE_CHECKING:
    from strata_jax.runtime.attachments import Attachment
    from strata_jax.runtime.runner import Runner


def checked_ids(ids: Any, vocab: int, what: str) -> list[int]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) != 1:
        raise StrataError(f"{what} must be a list of token ids, not {type(ids).__name__}")
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    for each in ids:
        whole = type(each) is int or (isinstance(each, numbers.Integral) and not isinstance(each, bool))
        if not whole or not 0 <= each < vocab:
            raise StrataError(f"{each!r:.40} in {what} is not a token id: the model has ids 0 to {vocab - 1}")
    return list(map(int, ids))


class Request:
    keys: Keys
    may_resume = False  # whether it can start from a snapshot, and so leave the prompt's beginning unread
    stop_string: str | None = None

    def __init__(
        self, tokens: list[int], attachment: "Attachment | None" = None, observed: Observations | None = None
    ) -> None:
        self.tokens, self.attachment, self.observed = tokens, attachment, observed or Observations()
        self.max_length = len(tokens)
        self.pictures: tuple[PlacedPicture, ...] = ()
        self.result: Any = None
        self.on_event: Callable[[Event], None] = lambda _: None  # called on the engine's thread
        self.scope = ""  # only requests of one scope reuse each other's tokens
        self.lazy = False  # whether it runs only while somebody waits for the engine
        self.cancelled = False
        self.finished: Finished | None = None
        # The scheduler keeps the rest.
        self.number = 0  # in order of arrival
        self.overtaken = 0  # tokens computed for later arrivals while it waited
        self.slot: int | None = None
        self.pages: list[Page] = []
        self.parked = False
        self.path: Path | None = None
        self.restore: Restore | None = None  # while its beginning is on its way from disk
        self.num_offered = 0  # positions whose pages have been offered to the disk
        self.branches: set[int] = set()  # positions at which later prompts are likely to part from it
        self.num_computed = self.state_position = 0  # as in `SequenceState`, as of the last recorded work

    @property
    def done(self) -> bool:
        return self.finished is not None

    @property
    def reuse_scope(self) -> str:
        """What has been computed without the adapter is of no use with it."""
        return f"{not self.attachment or self.attachment.adapter} {self.scope}"

    @property
    def own_slot(self) -> int:
        assert self.slot is not None
        return self.slot

    def admitted(self) -> None:
        """It has just been given a slot."""

    def report_progress(self) -> None:
        """More of its prompt has been read, or reused."""

    def resume(self, num_computed: int, state_position: int) -> None:
        """From a snapshot."""
        self.num_computed, self.state_position = num_computed, state_position

    def chunk(self, length: int) -> Chunk:
        """Its next so many tokens."""
        where = self.own_slot, self.tokens, self.num_computed, length, self.state_position
        record = self.observed.wants_experts
        return Chunk(self.number, *where, self.attachment, record, pictures=self.pictures, scope=self.reuse_scope)

    def record_chunk(self, passes: list[Pass]) -> None:
        for each in passes:
            self.num_computed, self.state_position = self.num_computed + each.length, each.state_position
            self.observed.add(each.length, each.captured, each.experts)

    def finish(self, reason: EndReason, error: BaseException | None = None) -> None:
        self.finished = Finished(reason, self.result, error, self.stop_string)
        self.on_event(self.finished)


class Errand(Request):
    """Its result is a tuple of what `run` returns, which may be None."""

    def __init__(self, run: Callable[["Runner", int], object]) -> None:
        super().__init__([0])
        self.run = run


class Logits(Request):
    """The model's or the draft head's, for a known text."""

    def __init__(
        self, prompt: Prompt, attachment: "Attachment | None", vocab: int, output: Output, window: int | None
    ) -> None:
        super().__init__(prompt.ids, attachment)
        self.pictures = prompt.pictures
        self._output, self._window, self._values = output, window, np.empty((len(prompt.ids), vocab), np.float32)

    def chunk(self, length: int) -> Chunk:
        return super().chunk(length)._replace(output=self._output, window=self._window)

    def record_chunk(self, passes: list[Pass]) -> None:
        values = np.concatenate([rows for each in passes for rows in each.outputs])
        self._values[self.num_computed :][: len(values)] = values
        super().record_chunk(passes)
        if self.num_computed == len(self.tokens):  # the draft head has no token to pair the last state with
            self.result = self._values if self._output == "logits" else self._values[:-1]


class Scoring(Request):
    def __init__(
        self, prompt: Prompt, attachment: "Attachment | None", observed: Observations, alternatives: int
    ) -> None:
        super().__init__(prompt.ids, attachment, observed)
        self.pictures = prompt.pictures
        self._alternatives, self._logprobs = alternatives, list[np.ndarray]()
        self._top: list[list[tuple[int, float]]] = []

    def chunk(self, length: int) -> Chunk:
        return super().chunk(length)._replace(output="ratings")

    def record_chunk(self, passes: list[Pass]) -> None:
        super().record_chunk(passes)
        for logprobs, top in (ratings for each in passes for ratings in each.outputs):
            self._logprobs.append(logprobs)
            if wanted := self._alternatives:
                rows = zip(top.ids[:, :wanted].tolist(), top.values[:, :wanted].tolist(), strict=True)
                self._top += [list(zip(ids, values, strict=True)) for ids, values in rows]
        if self.num_computed == len(self.tokens):  # nothing follows the last token
            observed = self.observed.experts(), self.observed.take_captured()
            self.result = Score(self.tokens, np.concatenate(self._logprobs)[:-1], self._top[:-1], *observed)
