"""Each role's weights and programs, in the process of its device. The state is passed in, and returned."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.expert_cache import Pool
from pallas_kernels.invariance import invariant
from pallas_kernels.rows import TILE, Rows
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import Draft, DrafterInputs, DrafterRows, MtpProposer
from strata_jax.decoding.sampling import MOST_ALTERNATIVES, TopLogprobs, top_k
from strata_jax.decoding.stage import Activations, Batch, Logits, ModelOutput, Pieces
from strata_jax.decoding.state import DraftTokens, Held, RoleState, SequenceState
from strata_jax.decoding.taps import StageTaps, without_adapters
from strata_jax.model import Decoder, Layer, LayerState, Residual, StateShape
from strata_jax.model.transfer import send, zeros_on
from strata_jax.placement.workspace import copies_experts_ahead
from strata_jax.runtime.layer_programs import LayerPrograms
from strata_jax.runtime.programs import Device, Programs, bind, compile_chain, program
from strata_jax.runtime.staging import ExpertsAhead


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

    def __init__(self, device: Device, shape: StateShape) -> None:
        super().__init__(device)
        self._shape = shape

    def empty_state(self, *, sees: bool) -> SequenceState:
        self.forget_outputs()
        return zeros_on(self.device, jax.eval_shape(lambda: SequenceState.empty(self._shape, sees=sees)))

    def write_slot(self, sequences: SequenceState, slot: np.ndarray, values: SequenceState) -> SequenceState:
        return program(_write_slot, donate=(0,))(sequences, slot, values)

    def rate(self, logits: Logits, following: np.ndarray) -> Ratings:
        return jax.device_get(program(_rate)(logits, following))


def _slice_rows[T](tree: T, first: Array, *, size: int) -> T:
    return jax.tree.map(lambda each: lax.dynamic_slice_in_dim(each, first, size), tree)


def _as_program(function: Callable[..., Any], module: Any) -> Callable[..., Any]:
    if function is stage.rank_experts:
        return bind(function, module, donate=(1,))
    return bind(function, module, static=("with_logits",) if function is stage.compute_logits else ())


def _as_programs(decoder: Decoder, layers: list[LayerPrograms]) -> Pieces:
    return Pieces.of(decoder, _as_program, layers, tapped_layers=[each.tapped for each in layers])


@contextlib.contextmanager
def _bypassing(pool: Held[Pool], *, is_window: bool) -> Iterator[None]:
    """A prompt's experts never enter the cache, even if it is read in windows."""
    if not (is_window and pool.value.cache):
        yield
        return
    pool.value = pool.value.with_cache(bypassed=True)
    try:
        yield
    finally:
        pool.value = pool.value.with_cache(bypassed=False)


class LayerRole(Programs):
    def __init__(self, device: Device, weights: object, layers: list[Layer], shape: StateShape) -> None:
        super().__init__(device, weights)
        self._layers, self._shape = layers, shape

    def empty_state(self) -> Held[list[LayerState]]:
        self.forget_outputs()
        shapes = jax.eval_shape(lambda: [layer.empty_state(self._shape) for layer in self._layers])
        return Held(zeros_on(self.device, shapes))


class Stage(LayerRole):
    """On kernels a window is one program, and so one CUDA graph. Anything else runs a layer at a time: layers of one
    shape then share a program, whatever the split, and XLA cannot fuse across their edges."""

    def __init__(self, device: Device, decoder: Decoder, shape: StateShape, *, invariant: bool) -> None:
        super().__init__(device, decoder, list(decoder.layers), shape)
        self._on_kernels = decoder.layers[0].implementation != "reference"
        self._invariant = invariant and (self._on_kernels or decoder.layers[0].for_cpu)  # or else it reads in windows
        self._layer_programs = [LayerPrograms(each) for each in decoder.layers]
        self._pieces = _as_programs(decoder, self._layer_programs)
        is_cached = decoder.layers[0].ffn.cache_layer is not None
        self._experts_ahead = ExpertsAhead(decoder, device) if is_cached and self._on_kernels else None
        self._compiled_chunks: set[Any] = set()

    @functools.cached_property
    def _unadapted_pieces(self) -> Pieces:
        decoder = without_adapters(self.weights)
        return _as_programs(decoder, [LayerPrograms(each) for each in decoder.layers])

    def _pieces_for(self, *, adapter: bool) -> Pieces:
        return self._pieces if adapter else self._unadapted_pieces

    def run(self, part: Callable[..., Any], state: Any, *inputs: Any, **options: Any) -> tuple[Any, Any]:
        if part is stage.verify and not self._on_kernels:
            x, taps = inputs
            return stage.forward(self._pieces_for(adapter=not taps or taps.adapter), state, x, taps)
        return super().run(part, state, *inputs, **options)

    def load_batch(self, recent: np.ndarray, spans: np.ndarray, *, chunk: bool, **others: Any) -> Batch:
        """`spans` is int32[4, slots]: the arrays that `Rows.of` takes. `others` are the later fields of `Batch`."""
        lay_out = program(Rows.of, static=("size", "chunk"))
        rows = lay_out(len(recent), *jax.device_put(list(spans), self.device), chunk=chunk)
        return Batch(jax.device_put(recent, self.device), rows, **send(others, self.device))

    def prefill(
        self, state: RoleState, x: Batch | Activations, taps: StageTaps | None, *, record: bool, is_warm_up: bool
    ) -> tuple[Activations, RoleState]:
        """`taps` are a request's hooks and captures, and `record` keeps the routing."""
        pieces = self._pieces_for(adapter=not taps or taps.adapter)
        rows = x.rows if isinstance(x, Batch) else x.context.rows
        is_large = copies_experts_ahead(self.weights.layers[0].config, len(rows.slot))
        ahead = self._experts_ahead if is_large and not taps else None
        with invariant(self._invariant), _bypassing(state.pool, is_window=not rows.chunk):
            entering = pieces.embed(x) if pieces.embed else x
            assert isinstance(entering, Activations)
            if not taps:
                self._compile_layers(state, entering, ahead)
            layers = ahead.layers(with_experts=not is_warm_up) if ahead else pieces.layers
            # It has no head and ranks no experts, even if it is laid out as a window.
            pieces = pieces._replace(embed=None, layers=layers, compute_logits=None, rank_experts=None)
            return stage.forward(pieces, state, entering, taps, record=record)  # type: ignore[return-value]

    def _compile_layers(self, state: RoleState, x: Activations, ahead: ExpertsAhead | None) -> None:
        """Before the first chunk of a kind. In a pack of mixed types, nearly every layer is a program of its own."""
        states, pool = state.layers.value, state.pool.value
        kind = len(x.context.rows.slot), jax.tree.structure((x.residual, x.context, pool))
        if kind in self._compiled_chunks:
            return

        if ahead:
            ahead.compile(states, pool, x)
        else:
            programs, operands = [], []
            for layer, layer_state in zip(self._layer_programs, states, strict=True):
                programs += [part.program for part in layer.parts]
                operands += [part.share_of(layer_state, pool) for part in layer.parts]
            compile_chain(programs, lambda number, residual: (residual, *operands[number], x.context), x.residual)
        self._compiled_chunks.add(kind)

    def _head(self, *, adapter: bool) -> Callable[..., ModelOutput]:
        head = self._pieces_for(adapter=adapter).compute_logits
        assert head is not None
        return head

    def hidden(self, residual: Residual, *, adapter: bool) -> Array:
        return self._head(adapter=adapter)(residual, with_logits=False).hidden

    def compute_logits(self, residual: Residual, first: np.int32, *, size: int, adapter: bool) -> ModelOutput:
        """Of some rows of a chunk."""
        return self._head(adapter=adapter)(program(_slice_rows, static=("size",))(residual, first, size=size))


class Drafter(LayerRole):
    """The head's weights are shared by all slots; each slot owns only its part of the state."""

    def __init__(self, device: Device, proposer: MtpProposer, shape: StateShape, *, one_scan: bool) -> None:
        super().__init__(device, proposer, [proposer.head.layer], shape)
        self._one_scan, self._waits = one_scan, 0
        self._fill = bind(MtpProposer.draft_fill, proposer, donate=(1,), static=("chunk",))
        self._logits = bind(MtpProposer.logits, proposer, donate=(1,))
        self._once = bind(MtpProposer.draft_once, proposer, donate=(1,))

    def run(self, part: Callable[..., Any], state: Any, *inputs: Any, **options: Any) -> tuple[Any, Any]:
        if part is MtpProposer.propose and not self._one_scan:
            return self._propose_one_by_one(state, *inputs)
        return super().run(part, state, *inputs, **options)

    def _propose_one_by_one(self, state: RoleState, seen: DrafterInputs) -> tuple[DraftTokens, RoleState]:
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

    def fill(self, state: RoleState, rows: DrafterRows) -> RoleState:
        """Extend the cache by a chunk, in one pass."""
        return self._fill(state, rows._replace(pictures=send(rows.pictures, self.device)), chunk=True)[1]

    def fill_by_window(self, state: RoleState, rows: DrafterRows) -> RoleState:
        """The baseline: eight rows at a time. All of `rows` but `hidden` is on the host."""
        for first in range(0, int(rows.num_rows.sum()), TILE):
            by_row = rows.tokens, rows.positions, rows.pictures
            tokens, positions, pictures = jax.tree.map(operator.itemgetter(slice(first, first + TILE)), by_row)
            window = DrafterRows(
                hidden=program(_slice_rows, static=("size",))(rows.hidden, np.int32(first), size=TILE),
                tokens=tokens,
                first=rows.first,
                num_rows=(rows.num_rows - first).clip(0, TILE),
                start=rows.start + first,
                positions=positions,
                pictures=pictures,
            )
            _, state = self._fill(state, window, chunk=False)
        return state

    def logits(self, state: RoleState, rows: DrafterRows) -> tuple[Array, RoleState]:
        return self._logits(state, rows)

    def over_whole_vocabulary(self, logits: Array) -> np.ndarray:
        """With -inf for the tokens that the head never drafts."""
        head = self.weights.head
        whole = np.full((len(logits), head.config.vocab), -np.inf, np.float32)
        whole[:, slice(None) if head.token_map is None else np.asarray(head.token_map)] = logits
        return whole
