"""What the scheduler asks of the runner, and what it hears back. It is plain data, and needs no JAX.

A request is named by its number, and a page by its *frame*: the room that it has in every device's pool.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from strata_jax.runtime.draft_width import Drafts
from strata_jax.text.pictures import PlacedPicture

if TYPE_CHECKING:
    from strata_jax.decoding.sampling import SamplingParams, TopLogprobs
    from strata_jax.runtime.attachments import Attachment
    from strata_jax.runtime.runner import Runner


@dataclass(eq=False)
class Saved:
    """Room in RAM for a page or a recurrent state. The runner fills it, as its `StateLayout` describes."""

    arrays: Any = None


class Part(NamedTuple):
    """One array of one layer's state. Its name and shape are the same under any placement."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StateLayout(NamedTuple):
    """What `Saved.arrays` has for each place."""

    page: list[list[Part]]  # one array, with these parts end to end. Places without pages are left out.
    recurrent: list[list[Part]]  # a list of arrays


class PageCopy(NamedTuple):
    source: int | Saved
    target: int | Saved


class Admission(NamedTuple):
    request: int
    slot: int
    attachment: "Attachment | None"
    recurrent_state: Saved | None  # to start from


type Output = Literal["logits", "draft logits", "ratings"]


class Chunk(NamedTuple):
    """Known tokens to read into a slot."""

    request: int
    slot: int
    tokens: Sequence[int]  # the whole sequence
    start: int
    length: int
    state_position: int
    attachment: "Attachment | None" = None
    record: bool = False  # whether the routing is wanted
    sampling: "SamplingParams | None" = None  # if a reply follows; the drafters then read along
    output: Output | None = None
    window: int | None = None  # to read it so many rows at a time, by a step's own programs
    pictures: tuple[PlacedPicture, ...] = ()  # of the whole sequence
    scope: str = ""  # whose they are
    is_warm_up: bool = False  # whether it only serves to compile

    @property
    def adapter(self) -> bool:
        return not self.attachment or self.attachment.adapter

    @property
    def end(self) -> int:
        return self.start + self.length


class Start(NamedTuple):
    """Hands a slot over to the steps. The first reads the rest of `tokens`, which must fit one window."""

    request: int
    slot: int
    tokens: Sequence[int]
    num_computed: int
    state_position: int
    max_length: int
    sampling: "SamplingParams"
    pictures: tuple[PlacedPicture, ...] = ()  # all before `num_computed`


class Task(NamedTuple):
    """Anything else that needs the devices to itself, such as warming up."""

    request: int
    slot: int
    run: Callable[["Runner", int], object]


class Decode(NamedTuple):
    """A request that wants a step, as of the last one that was recorded."""

    request: int
    slot: int
    tokens: Sequence[int]
    num_computed: int
    max_length: int
    started: bool  # whether it has its first token
    drafts: Drafts
    attachment: "Attachment | None" = None
    timed: bool = False  # whether its drafting is to be measured
    # Slow work for a thread of the host, before each step. Both are given the most drafts that the step will have.
    make_masks: Callable[[int], np.ndarray] | None = None  # a grammar's
    make_drafts: Callable[[int], np.ndarray] | None = None  # a Python drafter's


@dataclass
class Work:
    """Either `decode`, or any of the fields before it, which are done in their order once the steps have stopped."""

    page_copies: list[PageCopy] = field(default_factory=list)
    frames_in_use: frozenset[int] | None = None  # if they have changed. The others are expert slots.
    tables: dict[int, list[int]] = field(default_factory=dict)  # a slot's frames, if they have changed
    snapshots: list[tuple[int, Saved]] = field(default_factory=list)  # a slot, and room for its recurrent state
    snapshot_to_ram: Saved | None = None  # as the newest may otherwise stay on the devices
    admissions: list[Admission] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    chunk: Chunk | None = None
    task: Task | None = None

    decode: list[Decode] = field(default_factory=list)
    most_steps: int | None = None  # after which there will be other work
    active: frozenset[int] = frozenset()  # all requests that have a slot

    @property
    def stops_steps(self) -> bool:
        copies = self.page_copies or self.frames_in_use is not None or self.tables or self.snapshots
        return bool(copies or self.snapshot_to_ram or self.admissions or self.starts or self.chunk or self.task)


class CacheTraffic(NamedTuple):
    hits: int = 0
    misses: int = 0
    bytes_moved: int = 0
    disk_reads: int = 0  # of experts that were not in RAM either


class StepResult(NamedTuple):
    """What a step gave one request. The first three have an entry for each row that was kept."""

    tokens: list[int]
    logprobs: list[float]
    top: "TopLogprobs"
    num_rows: int  # rejected ones included
    experts: np.ndarray | None  # int32[num_rows, layers, experts of a token]
    captured: dict[str, np.ndarray]  # float32[num_rows, ...] by point
    drafts: list[int]  # for the next step
    draft_probabilities: list[float]
    draft_confidences: list[float]
    own_drafts: Sequence[int] | None = None  # that a Python drafter made for this step
    traffic: CacheTraffic = CacheTraffic()  # of the whole step
    host_waits: int = 1
    draft_seconds: float = 0.0


class Pass(NamedTuple):
    """What one pass through the layers gave: a whole chunk, or one window of it."""

    length: int
    state_position: int  # after it
    captured: dict[str, np.ndarray]
    experts: np.ndarray | None
    outputs: list[Any]  # of the kind that the chunk asked for, some rows at a time
    disk_reads: int = 0  # of experts


@dataclass
class Outcome:
    steps: list[dict[int, StepResult]] = field(default_factory=list)  # each by request
    ran_on: frozenset[int] = frozenset()  # requests with later steps queued, whose state may so have moved on
    passes: list[Pass] = field(default_factory=list)  # of the chunk
    task_result: object = None
    unsaved: list[Saved] = field(default_factory=list)  # snapshots that failed
    errors: dict[int, BaseException] = field(default_factory=dict)  # by request
    loss: BaseException | None = None  # an error that took all pages and states with it
