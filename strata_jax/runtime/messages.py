"""Between requests and steps: what the host writes into a step's inputs, and what it reads from its output."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.checkpoint import ModelConfig
from strata_jax.decoding.masks import MaskFormat, SlotMasks
from strata_jax.decoding.sampling import MOST_ALTERNATIVES, TopLogprobs
from strata_jax.decoding.state import DraftTokens, Routing, StepInputs, StepOutput, VerifyResult
from strata_jax.decoding.step import StepConfig
from strata_jax.runtime.attachments import Attachment
from strata_jax.runtime.executors import StepFormat
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.packing import Packing


class SlotWork(NamedTuple):
    """One request's share of a step."""

    slot: int
    max_rows: int
    # The next three are as of the last output that was read, which with a table on disk is the last step's.
    tokens: Sequence[int]
    num_computed: int
    drafts: Sequence[int]
    own_drafts: bool = False  # whether `drafts` come from a Python drafter, and so are news to the device
    masks: Future[np.ndarray] | None = None  # a grammar's allowed tokens, as bits, for the rows that sample
    attachment: Attachment | None = None
    masks_follow: bool = False  # `masks` are still the last step's; `ModelRunner.supply_masks` will bring these


class SlotResult(NamedTuple):
    """What a step gave one request. The first three have an entry for each row that was kept."""

    tokens: list[int]
    logprobs: list[float]
    top: TopLogprobs
    num_rows: int  # rejected ones included
    experts: np.ndarray | None  # int32[num_rows, layers, experts of a token]
    captured: dict[str, np.ndarray]  # float32[num_rows, ...] by point
    drafts: list[int]  # for the next step
    draft_probabilities: list[float]
    draft_confidences: list[float]


def step_format(config: StepConfig, model: ModelConfig, slots: int, table: NgramReader) -> StepFormat:
    def array(*shape: int, dtype: Any = np.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    drafts = jax.eval_shape(lambda: DraftTokens.none(slots))
    inputs = StepInputs(
        number=array(),
        first_row=array(slots),
        max_rows=array(slots),
        has_drafts=array(slots),
        drafts=drafts,
        has_mask=array(slots),
        ngram_rows=array(config.rows, *table.row_shape, dtype=np.uint8) if table.on_disk else None,
    )
    top = slots, TILE, min(MOST_ALTERNATIVES, model.vocab)
    verified = VerifyResult(
        num_rows=array(slots),
        num_kept=array(slots),
        tokens=array(slots, TILE),
        logprobs=array(slots, TILE, dtype=np.float32),
        top=TopLogprobs(array(*top, dtype=np.float32), array(*top)),
    )
    routing = None
    if model.moe:
        routing = Routing(array(config.rows, model.layers, model.moe.used), array(model.layers), array(model.layers))
    output = StepOutput(array(), verified, drafts, routing)
    return StepFormat(config, Packing.of(inputs), MaskFormat(slots, config.rows, model.vocab), Packing.of(output))


def write_inputs(format: StepFormat, window: Sequence[tuple[SlotWork, int]], table: NgramReader) -> np.ndarray:
    """`window` has each request's work and first row. The step's number is left for the queue to write."""
    words = np.zeros(format.inputs.size, np.int32)
    inputs = format.inputs.view(words)
    for work, first_row in window:
        slot = work.slot
        inputs.first_row[slot], inputs.max_rows[slot] = first_row, work.max_rows
        if work.own_drafts:
            inputs.has_drafts[slot], inputs.drafts.length[slot] = 1, len(work.drafts)
            inputs.drafts.tokens[slot, : len(work.drafts)] = work.drafts
        inputs.has_mask[slot] = work.masks is not None
        if table.on_disk:
            since = max(0, work.num_computed - table.lookback)
            known = [*work.tokens[since:], *work.drafts]
            recent = table.recent(known, work.num_computed - since, work.max_rows)
            inputs.ngram_rows[first_row : first_row + work.max_rows] = table.gather(recent)
    return words


def write_masks(format: StepFormat, window: Sequence[tuple[SlotWork, int]], number: int) -> np.ndarray:
    """Those that are ready. The first row that samples is that of a sequence's last known token."""
    by_slot = {}
    for work, first_row in window:
        if work.masks and work.masks.done() and not work.masks.exception():
            known = len(work.tokens) - work.num_computed
            by_slot[work.slot] = SlotMasks(first_row + known - 1, work.masks.result()[: work.max_rows - known + 1])
    return format.masks.write(number, by_slot)


def read_slot(output: StepOutput, captured: Mapping[str, np.ndarray], slot: int, first_row: int) -> SlotResult:
    """`output` is in NumPy."""
    verified, drafts = output.verified, output.drafts
    num_rows, kept, proposed = int(verified.num_rows[slot]), int(verified.num_kept[slot]), int(drafts.length[slot])
    return SlotResult(
        tokens=verified.tokens[slot, :kept].tolist(),
        logprobs=verified.logprobs[slot, :kept].tolist(),
        top=TopLogprobs(verified.top.values[slot], verified.top.ids[slot]),
        num_rows=num_rows,
        experts=None if output.routing is None else np.asarray(output.routing.experts[first_row:][:num_rows]),
        captured={name: rows[first_row:][:num_rows] for name, rows in captured.items()},
        drafts=drafts.tokens[slot, :proposed].tolist(),
        draft_probabilities=drafts.probabilities[slot, :proposed].tolist(),
        draft_confidences=drafts.confidences[slot, :proposed].tolist(),
    )
