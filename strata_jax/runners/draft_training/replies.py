"""The model's own replies and hidden states, generated in a wide batch and cached, a file for each conversation."""

import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

from pallas_kernels.attention import CAPACITY_STEP
from pallas_kernels.matmul import to_half
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import Checkpoint
from strata_jax.errors import StrataError
from strata_jax.files import atomic_path
from strata_jax.model import Decoder, LayerState, Loader, Source, StateShape
from strata_jax.model.ngram import table_rows_on_host
from strata_jax.text import ChatTemplate, Tokenizer

logger = logging.getLogger(__name__)

_TOP_K = 40


class Request(NamedTuple):
    prompt: str
    temperature: float = 0.0
    seed: int = 0


class Conversation(NamedTuple):
    tokens: np.ndarray  # int32[n]: the prompt and the reply, less the reply's last token
    hidden: np.ndarray  # float16[n, streams, width]
    greedy: np.ndarray  # int32[n]: the model's best token after each position
    prompt_length: int


@dataclass
class _Slot:
    """A conversation under way. The model has read as many tokens as there are hidden states."""

    path: Path
    request: Request
    tokens: list[int]
    prompt_length: int
    hidden: list[np.ndarray] = field(default_factory=list)
    greedy: list[int] = field(default_factory=list)

    def inherit(self, earlier: "_Slot") -> None:
        """Skip the tokens, such as a system prompt, whose keys and values `earlier` left in the slot."""
        most = min(len(self.tokens), len(earlier.tokens)) - 1
        shared = next((i for i in range(most) if self.tokens[i] != earlier.tokens[i]), most)
        self.hidden, self.greedy = earlier.hidden[:shared], earlier.greedy[:shared]

    def advance(self, hidden: np.ndarray, logits: np.ndarray, ids: np.ndarray) -> None:
        self.hidden.append(hidden.copy())
        self.greedy.append(ids[0])
        if len(self.hidden) == len(self.tokens):
            noise = np.random.default_rng([self.request.seed, len(self.tokens)]).gumbel(size=len(ids))
            self.tokens.append(int(ids[np.argmax(logits + self.request.temperature * noise)]))

    def save(self) -> None:
        tokens, greedy = np.array(self.tokens[:-1], np.int32), np.array(self.greedy, np.int32)
        with atomic_path(self.path) as temporary:
            np.savez(temporary, tokens=tokens, hidden=self.hidden, greedy=greedy, prompt_length=self.prompt_length)


def collect_replies(
    checkpoint: Checkpoint, requests: Sequence[Request], folder: Path, *, length: int, slots: int
) -> list[Conversation]:
    """A conversation of at most `length` tokens for each request. Only those that `folder` lacks are generated."""
    tokenizer = Tokenizer(checkpoint.vocabulary)
    template = ChatTemplate(checkpoint.vocabulary, tokenizer)
    types = sorted({tensor.type for tensor in checkpoint.tensors.values()})
    wanted = []
    for request in requests:
        ids = template.encode([{"role": "user", "content": request.prompt}])
        if len(ids) >= length:
            raise StrataError(f"the prompt {request.prompt[:40]!r} has {len(ids)} tokens; raise --length from {length}")
        key = repr((checkpoint.fingerprint, types, ids, request.temperature, request.seed, length))
        wanted.append(_Slot(folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz", request, ids, len(ids)))
    paths = [each.path for each in wanted]
    missing = list({each.path: each for each in wanted if not each.path.exists()}.values())
    logger.info("%d of %d conversations are still to be generated", len(missing), len(wanted))
    if missing:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StrataError(f"cannot make the folder {folder}: {error.strerror}") from error
        finished = _generate(checkpoint, missing, tokenizer.end_ids, length, slots)
        for each in tqdm(finished, "replies", len(missing), mininterval=10):
            each.save()
    return [_read(path) for path in paths]


def _read(path: Path) -> Conversation:
    with np.load(path) as file:
        return Conversation(file["tokens"], file["hidden"], file["greedy"], int(file["prompt_length"]))


@functools.partial(jax.jit, donate_argnums=1)
def _step(
    model: Decoder, states: list[LayerState], recent: Array, position: Array, ngram_rows: Array | None
) -> tuple[list[LayerState], Array, Array, Array]:
    """One row for each slot whose position is not -1. Returns its hidden state, and its best logits and their ids."""
    size, start = len(recent), jnp.maximum(position, 0)
    rows = Rows.of(size, jnp.arange(size), (position >= 0).astype(jnp.int32), start, jnp.maximum(start - 1, 0))
    assert model.embedding is not None and model.head is not None
    residual, step = model.embedding(recent, rows, ngram_rows)
    residual, states, _, _ = model(residual, states, None, step)
    hidden, logits = model.head(residual)
    assert logits is not None
    return states, to_half(hidden), *lax.top_k(logits, _TOP_K)


def _generate(
    checkpoint: Checkpoint, waiting: list[_Slot], end_ids: Sequence[int], length: int, size: int
) -> Iterator[_Slot]:
    """Prompts are read a token at a time beside the other slots' replies, so one program does all the work."""
    config, device = checkpoint.config, jax.devices()[0]
    source = Source(checkpoint.tensors, "cuda", widen=False) if device.platform == "gpu" else Source(checkpoint.tensors)
    model = Loader().load(Decoder(config, source), device)
    states = jax.device_put(model.empty_state(StateShape(size, length + -length % CAPACITY_STEP, "bf16")), device)
    history = config.ngram.size if config.ngram else 1
    active, queue = dict(enumerate(waiting[:size])), iter(waiting[size:])
    while active:
        recent, position = np.full((size, history), -1, np.int32), np.full(size, -1, np.int32)
        for i, slot in active.items():
            position[i] = len(slot.hidden)
            latest = slot.tokens[position[i] :: -1][:history]
            recent[i, : len(latest)] = latest
        ngram_rows = None
        if config.ngram:
            ngram_rows = checkpoint.tensors["per_layer_token_embd"].take(table_rows_on_host(recent, config.ngram))
        states, *outputs = _step(model, states, recent, position, ngram_rows)
        hidden, logits, ids = jax.device_get(outputs)
        for i, slot in list(active.items()):
            slot.advance(hidden[i], logits[i], ids[i])
            if len(slot.tokens) > slot.prompt_length and (slot.tokens[-1] in end_ids or len(slot.tokens) > length):
                yield active.pop(i)
                if following := next(queue, None):
                    active[i] = following
                    if not any(config.recurrent):  # a recurrent state cannot be wound back
                        following.inherit(slot)
                slot.hidden = []
