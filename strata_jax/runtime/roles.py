"""Each role's weights and programs, in the process of its device. The state is passed in, and returned."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import ExpertCache
from pallas_kernels.invariance import invariant
from pallas_kernels.rows import TILE, Rows
from pallas_kernels.simt import Implementation, Stacked
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import Draft, DrafterInputs, DrafterRows, MtpProposer
from strata_jax.decoding.sampling import MOST_ALTERNATIVES, TopLogprobs, top_k
from strata_jax.decoding.stage import Activations, Batch, Logits, ModelOutput, Pieces
from strata_jax.decoding.state import DraftTokens, SequenceState, StageState
from strata_jax.decoding.taps import StageTaps
from strata_jax.model import Decoder, Residual, StateShape
from strata_jax.model.transfer import send, zeros_on
from strata_jax.placement.workspace import copies_experts_ahead
from strata_jax.runtime.programs import Programs, bind, program
from strata_jax.runtime.staging import ExpertsAhead

logger = logging.getLogger(__name__)


def _write_slot(sequences: SequenceState, slot: Array, values: SequenceState) -> SequenceState:
    return jax.tree.map(lambda whole, one: whole.at[slot].set(one), sequences, values)


class Ratings(NamedTuple):
    logprobs: Array  # float32[rows]: of the token that follows each row
    top: TopLogprobs


def _rate(logits: Logits, following: Array) -> Ratings:
    logprobs = logits.values - logits.logsumexp[:, None]
    return Ratings(jnp.take_along_axis(logprobs, following[:, None], 1)[:, 0], top_k(logprobs, MOST_ALTERNATIVES))


class Sampler(Programs):
    """It has no weights. Its state is the sequences."""

    def __init__(self, device: Any, shape: StateShape) -> None:
        super().__init__(device)
        self._shape = shape

    def empty_state(self) -> SequenceState:
        self.forget_outputs()
        return zeros_on(self.device, jax.eval_shape(lambda: SequenceState.empty(self._shape)))

    def write_slot(self, sequences: SequenceState, slot: np.ndarray, values: SequenceState) -> SequenceState:
        return program(_write_slot, donate=(0,))(sequences, slot, values)

    def rate(self, logits: Logits, following: np.ndarray) -> Ratings:
        return jax.device_get(program(_rate)(logits, following))


def _slice_rows[T](tree: T, first: Array, *, size: int) -> T:
    return jax.tree.map(lambda each: lax.dynamic_slice_in_dim(each, first, size), tree)


def _as_program(function: Callable[..., Any], module: Any) -> Callable[..., Any]:
    if function in (stage.layer, stage.tapped_layer):
        return bind(function, module, donate=(2, 3))
    if function is stage.rank_experts:
        return bind(function, module, donate=(1,))
    return bind(function, module, static=("with_logits",) if function is stage.compute_logits else ())


def _lend(cache: ExpertCache, lent_part: Array, *, implementation: Implementation) -> ExpertCache:
    whole = dataclasses.replace(cache, pool=Stacked(cache.pool, lent_part))
    return expert_cache.lend(whole, implementation=implementation)


lend_program = program(_lend, donate=(0,), static=("implementation",))


class Stage(Programs):
    """On kernels a window is one program, and so one CUDA graph. Anything else runs a layer at a time: layers of one
    shape then share a program, whatever the split, and XLA cannot fuse across their edges."""

    def __init__(
        self,
        device: Any,
        decoder: Decoder,
        shape: StateShape,
        new_cache: Callable[[], ExpertCache] | None,
        *,
        invariant: bool = False,
    ) -> None:
        super().__init__(device, decoder)
        self._shape, self._new_cache = shape, new_cache
        self._on_kernels = decoder.layers[0].implementation != "reference"
        self._pieces = Pieces.of(decoder, _as_program)
        self._can_take_back = True
        self._invariant = invariant
        self._experts_ahead = ExpertsAhead(decoder, device) if new_cache and self._on_kernels else None

    def empty_state(self) -> StageState:
        self.forget_outputs()
        cache = self._new_cache() if self._new_cache else None
        return StageState(zeros_on(self.device, jax.eval_shape(lambda: self.weights.empty_state(self._shape))), cache)

    def run(self, part: Callable[..., Any], state: Any, *inputs: Any, **options: Any) -> tuple[Any, Any]:
        if part is stage.verify and not self._on_kernels:
            return stage.forward(self._pieces, state, *inputs)
        return super().run(part, state, *inputs, **options)

    def lend_slots(self, state: StageState) -> None:
        """Free the expert slots whose memory a prompt needs."""
        cache = state.expert_cache
        if cache is None or not isinstance(cache.pool, Stacked):
            return
        kept_part, lent_part = cache.pool
        state.expert_cache = lend_program(
            dataclasses.replace(cache, pool=kept_part), lent_part, implementation=self.weights.layers[0].implementation
        )
        jax.block_until_ready(state.expert_cache)
        lent_part.delete()

    def take_slots_back(self, state: StageState) -> None:
        """They return empty. They need their memory in one piece, so nothing of a prompt may be left on the device."""
        cache = state.expert_cache
        if cache is None or isinstance(cache.pool, Stacked) or not self._can_take_back:
            return
        assert cache.layout is not None
        shape = jax.ShapeDtypeStruct((cache.layout.lent_rows, cache.layout.row_words), cache.pool.dtype)
        try:
            lent_part = zeros_on(self.device, shape).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self._can_take_back = False  # XLA waits for seconds before each refusal
            logger.warning(
                "%s has no room to take back the %d expert slots that prompts borrow, so decoding goes on without "
                "them. If other arrays share the device, leave them room with --vram-limit",
                self.device,
                sum(size.lent for size in cache.layout.sizes),
            )
            return
        state.expert_cache = dataclasses.replace(cache, pool=Stacked(cache.pool, lent_part))

    def load_batch(self, recent: np.ndarray, spans: np.ndarray, ngram_rows: np.ndarray | None, *, chunk: bool) -> Batch:
        """`spans` is int32[4, slots]: the arrays that `Rows.of` takes."""
        lay_out = program(Rows.of, static=("size", "chunk"))
        rows = lay_out(len(recent), *jax.device_put(list(spans), self.device), chunk=chunk)
        return Batch(jax.device_put(recent, self.device), rows, send(ngram_rows, self.device))

    def prefill(
        self, state: StageState, x: Batch | Activations, taps: StageTaps | None, *, record: bool
    ) -> tuple[Activations, StageState]:
        """`taps` are a request's hooks and captures, and `record` keeps the routing."""
        pieces = self._pieces._replace(compute_logits=None)  # not even if the chunk is laid out as a window
        rows = x.rows if isinstance(x, Batch) else x.context.rows
        ahead = not taps and copies_experts_ahead(self.weights.layers[0].config, len(rows.slot))
        with invariant(self._invariant and self._on_kernels):
            if ahead and self._experts_ahead and state.expert_cache:
                pieces = pieces._replace(layers=self._experts_ahead.layers(state.expert_cache))
            return stage.forward(pieces, state, x, taps, record=record)  # type: ignore[return-value]

    def hidden(self, residual: Residual) -> Array:
        assert self._pieces.compute_logits is not None
        return self._pieces.compute_logits(residual, with_logits=False).hidden

    def compute_logits(self, residual: Residual, first: np.ndarray, *, size: int) -> ModelOutput:
        """Of some rows of a chunk."""
        assert self._pieces.compute_logits is not None
        return self._pieces.compute_logits(program(_slice_rows, static=("size",))(residual, first, size=size))

    def expert_bytes(self) -> np.ndarray:
        """Of one expert of each layer."""
        experts = [layer.ffn.experts for layer in self.weights.layers]
        return np.array([0 if each is None else 4 * each.data.shape[1] for each in experts], np.int64)

    def expert_uses(self, state: StageState) -> np.ndarray | None:
        return None if state.expert_cache is None else np.asarray(state.expert_cache.directory.uses)


class Drafter(Programs):
    """The head's weights are shared by all slots; each slot owns only its part of the state."""

    def __init__(self, device: Any, proposer: MtpProposer, shape: StateShape, *, one_scan: bool) -> None:
        super().__init__(device, proposer)
        self._shape, self._one_scan = shape, one_scan
        self._fill = bind(MtpProposer.draft_fill, proposer, donate=(1,), static=("chunk",))
        self._logits = bind(MtpProposer.logits, proposer, donate=(1,), static=("chunk",))
        self._once = bind(MtpProposer.draft_once, proposer, donate=(1,))
        self._waits = 0

    def empty_state(self) -> StageState:
        self.forget_outputs()
        cache = jax.eval_shape(lambda: self.weights.head.layer.empty_state(self._shape))
        return StageState([zeros_on(self.device, cache)], None)

    def run(self, part: Callable[..., Any], state: Any, *inputs: Any, **options: Any) -> tuple[Any, Any]:
        if part is MtpProposer.propose and not self._one_scan:
            return self._propose_one_by_one(state, *inputs)
        return super().run(part, state, *inputs, **options)

    def _propose_one_by_one(self, state: StageState, seen: DrafterInputs) -> tuple[DraftTokens, StageState]:
        """The baseline: the host waits for each draft, and stops once no slot is sure."""
        shape = self.weights.steps, self._shape.slots
        tokens, probabilities = np.zeros(shape, np.int32), np.full(shape, -1, np.float32)
        confidences = np.zeros(shape, np.float32)
        for step in range(self.weights.steps):
            (draft, rows), state = self._once(state, seen)
            seen = seen._replace(accepted=rows)
            (tokens[step], probabilities[step], confidences[step]), count = jax.device_get((draft, rows.num_rows))
            self._waits += 1
            if not (probabilities[: step + 1, count > 0] >= self.weights.min_p).all(0).any():
                break
        chain = Draft(*jax.device_put((tokens, probabilities, confidences), self.device))
        drafts, _ = super().run(MtpProposer.cut, None, chain)
        return drafts, state

    def take_waits(self) -> int:
        """How often that has waited since the last call."""
        waits, self._waits = self._waits, 0
        return waits

    def fill(self, state: StageState, rows: DrafterRows) -> StageState:
        """Extend the cache by a chunk, in one pass."""
        return self._fill(state, rows, chunk=True)[1]

    def fill_by_window(self, state: StageState, rows: DrafterRows) -> StageState:
        """The baseline: eight rows at a time. All of `rows` but `hidden` is on the host."""
        for first in range(0, int(rows.num_rows.sum()), TILE):
            window = DrafterRows(
                hidden=program(_slice_rows, static=("size",))(rows.hidden, np.int32(first), size=TILE),
                tokens=rows.tokens[first : first + TILE],
                first=rows.first,
                num_rows=(rows.num_rows - first).clip(0, TILE),
                start=rows.start + first,
            )
            _, state = self._fill(state, window, chunk=False)
        return state

    def logits(self, state: StageState, rows: DrafterRows, *, chunk: bool) -> tuple[Array, StageState]:
        return self._logits(state, rows, chunk=chunk)

    def token_map(self) -> np.ndarray | None:
        return jax.device_get(self.weights.head.token_map)
