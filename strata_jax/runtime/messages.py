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
from strata_jax.placement.plan import Plan
from strata_jax.runtime.executors import StepFormat
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.packing import Packing
from strata_jax.runtime.work import Decode, StepResult


class SlotWork(NamedTuple):
    """One request's share of a step."""

    wish: Decode
    max_rows: int
    masks: Future[np.ndarray] | None = None  # a grammar's allowed tokens, as bits, for the rows that sample
    masks_follow: bool = False  # `masks` are still the last step's; `Steps.supply_masks` will bring these
    least_confidence: tuple[float, float] = (0, 0)  # as in `StepInputs`
    unrecorded: Sequence[int] = ()  # tokens after those of `wish`. With a table on disk, the sequence has no more.


def step_format(config: StepConfig, model: ModelConfig, plan: Plan, table: NgramReader, *, adapts: bool) -> StepFormat:
    slots = plan.shape.slots

    def array(*shape: int, dtype: Any = np.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    drafts = jax.eval_shape(lambda: DraftTokens.none(slots))
    inputs = StepInputs(
        number=array(),
        first_row=array(slots),
        max_rows=array(slots),
        has_drafts=array(slots),
        drafts=drafts,
        least_confidence=array(slots, 2, dtype=np.float32) if adapts else None,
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
        routing = Routing(
            array(config.rows, model.layers, model.moe.used),
            array(plan.cache_layers, 2) if plan.has_expert_cache else None,
        )
    output = StepOutput(array(), verified, drafts, routing)
    return StepFormat(config, Packing.of(inputs), MaskFormat(slots, config.rows, model.vocab), Packing.of(output))


def write_inputs(format: StepFormat, window: Sequence[tuple[SlotWork, int]], table: NgramReader) -> np.ndarray:
    """`window` has each request's work and first row. The step's number is left for the queue to write."""
    words = np.zeros(format.inputs.size, np.int32)
    inputs = format.inputs.view(words)
    for work, first_row in window:
        wish, slot, drafts = work.wish, work.wish.slot, work.wish.drafts.tokens
        inputs.first_row[slot], inputs.max_rows[slot] = first_row, work.max_rows
        if wish.make_drafts:  # so they are news to the device
            inputs.has_drafts[slot], inputs.drafts.length[slot] = 1, len(drafts)
            inputs.drafts.tokens[slot, : len(drafts)] = drafts
        if inputs.least_confidence is not None:
            inputs.least_confidence[slot] = work.least_confidence
        inputs.has_mask[slot] = work.masks is not None
        if table.on_disk:
            since = max(0, wish.num_computed - table.lookback)
            known = [*wish.tokens[since:], *work.unrecorded, *drafts]
            recent = table.recent(known, wish.num_computed + len(work.unrecorded) - since, work.max_rows)
            inputs.ngram_rows[first_row : first_row + work.max_rows] = table.gather(recent)
    return words


def write_masks(format: StepFormat, window: Sequence[tuple[SlotWork, int]], number: int) -> np.ndarray:
    """Those that are ready. The first row that samples is that of a sequence's last known token."""
    by_slot = {}
    for work, first_row in window:
        if work.masks and work.masks.done() and not work.masks.exception():
            known = len(work.wish.tokens) - work.wish.num_computed
            by_slot[work.wish.slot] = SlotMasks(first_row + known - 1, work.masks.result()[: work.max_rows - known + 1])
    return format.masks.write(number, by_slot)


def read_slot(output: StepOutput, captured: Mapping[str, np.ndarray], slot: int, first_row: int) -> StepResult:
    """`output` is in NumPy."""
    verified, drafts = output.verified, output.drafts
    num_rows, kept, proposed = int(verified.num_rows[slot]), int(verified.num_kept[slot]), int(drafts.length[slot])
    return StepResult(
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
