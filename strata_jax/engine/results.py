"""What the engine returns."""

import dataclasses
import html
import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np


class Token(NamedTuple):
    """The event of one generated token."""

    id: int
    text: str  # what became safe to show: empty while a character or a possible stop string is unfinished
    logprob: float
    alternatives: list[tuple[int, float]]  # (id, log-probability), the likeliest first
    drafted: bool = False  # whether it is an accepted draft


type EndReason = Literal["eos", "stop_string", "length", "cancelled", "error"]


class Finished(NamedTuple):
    """A request's last event."""

    reason: EndReason
    result: Any  # a reply's `Result`, as far as it came; or the `Score`, if it was completed
    error: BaseException | None = None
    stop_string: str | None = None  # the one that ended the reply


type Event = Token | Finished


class Progress(NamedTuple):
    """How far a prompt has been read, in tokens."""

    read: int  # the reused ones included
    total: int
    reused: int


@dataclass(frozen=True)
class PoolUse:
    """Who holds a device's pool."""

    device: str
    expert_bytes: int
    kv_bytes: int  # of running requests
    idle_kv_bytes: int  # of conversations that may go on
    free_bytes: int


@dataclass(frozen=True)
class Stats:
    """The engine at one moment."""

    waiting: int  # requests without a slot
    running: int
    slots: int
    prefix_cache_bytes: int
    expert_hits: int  # of the expert caches, since loading
    expert_misses: int
    expert_bytes_moved: int
    failure: str | None  # why the engine can run nothing more, as when a worker process has died
    pools: tuple[PoolUse, ...] = ()
    expert_disk_reads: int = 0


@dataclass(frozen=True)
class RoundRecord:
    drafts: list[int]  # that the window checked
    probabilities: list[float]  # the draft head's own; NaN for a draft from elsewhere
    accepted: int
    seconds: float  # since the round before
    experts: np.ndarray | None  # int32[rows, layers, used] for every row of the window, rejected ones included


@dataclass
class Result:
    """One reply. Log-probabilities are the model's own, before temperature, penalties and filters."""

    tokens: list[int] = field(default_factory=list)  # an end token included
    text: str = ""
    finish_reason: str = ""  # stop, length, cancelled or error
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)  # if `logprobs=N` was given
    pieces: list[str] = field(default_factory=list)  # the text that each token released
    from_draft: list[bool] = field(default_factory=list)
    prompt_tokens: int = 0
    reused_tokens: int = 0
    image_tokens: int = 0  # of the prompt's
    rounds: int = 0
    host_waits: int = 0
    drafts_offered: int = 0
    drafts_accepted: int = 0
    offered_by_position: list[int] = field(default_factory=list)  # first drafts, second drafts, ...
    accepted_by_position: list[int] = field(default_factory=list)
    expert_slots: int = 0
    expert_hits: int = 0  # of the expert cache, in the rounds that this request took part in
    expert_misses: int = 0
    expert_bytes_moved: int = 0
    expert_disk_reads: int = 0  # in those rounds, and for its prompt
    prompt_seconds: float = 0.0  # from getting a slot to the first token
    decode_seconds: float = 0.0  # from the first token to the last
    draft_seconds: float = 0.0  # if `time_drafts` was set
    record: list[RoundRecord] = field(default_factory=list, repr=False)  # if `record` was set
    experts: np.ndarray | None = field(default=None, repr=False)  # likewise: int32[tokens, layers, used]
    prompt_experts: np.ndarray | None = field(default=None, repr=False)  # likewise, for each token of the prompt
    captured: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # a row for each position read

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def acceptance(self) -> float:
        return self.drafts_accepted / self.drafts_offered if self.drafts_offered else 0.0

    def as_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: plain(each) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return list(map(plain, value))
            if isinstance(value, np.ndarray):
                return plain(value.tolist()) if value.dtype.kind == "f" else value.tolist()
            return None if isinstance(value, float) and not math.isfinite(value) else value

        return plain(dataclasses.asdict(self)) | {"tokens_per_second": self.tokens_per_second}

    def summary(self) -> str:
        parts = [
            f"{self.prompt_tokens} prompt tokens ({self.reused_tokens} reused) in {self.prompt_seconds:.2f} s",
            f"{len(self.tokens)} tokens in {self.rounds} rounds at {self.tokens_per_second:.1f} tok/s",
        ]
        if self.drafts_offered:
            first = self.accepted_by_position[0] / self.offered_by_position[0]
            shares = f"{self.acceptance:.0%}; first drafts {first:.0%}"
            parts.append(f"{self.drafts_accepted} of {self.drafts_offered} drafts accepted ({shares})")
        if self.expert_hits or self.expert_misses:
            moved = f"{self.expert_bytes_moved / 1e6:.0f} MB moved"
            parts.append(f"expert cache: {self.expert_hits} hits, {self.expert_misses} misses, {moved}")
        if self.expert_disk_reads:
            parts.append(f"{self.expert_disk_reads} experts read from disk")
        return "; ".join(parts)

    def _repr_html_(self) -> str:
        spans = (
            f'<mark title="accepted draft">{html.escape(piece)}</mark>' if drafted else html.escape(piece)
            for piece, drafted in zip(self.pieces, self.from_draft, strict=True)
        )
        return f'<pre style="white-space: pre-wrap">{"".join(spans)}</pre><small>{self.summary()}</small>'


@dataclass(frozen=True)
class Score:
    tokens: list[int]
    logprobs: np.ndarray  # float32[tokens - 1]: of each token after the first, given those before it
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    experts: np.ndarray | None = None  # if `record` was set: int32[tokens, layers, used]
    captured: dict[str, np.ndarray] = field(default_factory=dict)  # a row for each token

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.logprobs.mean(dtype=np.float64)))

    def __repr__(self) -> str:
        return f"<Score of {len(self.tokens)} tokens: perplexity {self.perplexity:.4g}>"
