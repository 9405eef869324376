"""Fitting the draft layer to a model's conversations."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from strata_jax.checkpoint import Checkpoint
from strata_jax.errors import StrataError
from strata_jax.model import DraftHead, Head
from strata_jax.runners.draft_training.head import (
    TRAINED,
    Tensors,
    initial_tensors,
    load_draft_head,
    load_model_head,
    model_logits,
    read_sequence,
)
from strata_jax.runners.draft_training.replies import Conversation

logger = logging.getLogger(__name__)

_LONGEST_GAP = 2048
_REPORT_EVERY = 20


@dataclass(frozen=True)
class Recipe:
    steps: int = 600
    batch: int = 4  # sequences in a step
    sequence: int = 512  # rows in a sequence
    ffn_width: int = 1024
    learning_rate: float = 0.02
    weight_decay: float = 0.05
    state_weight: float = 2.0  # of the state's error, beside the divergence of the logits
    noise: float = 0.2  # added to the input state, in units of its spread
    seed: int = 0


class Sequences(NamedTuple):
    """Row i pairs the state at i with token i + 1, and should give the state at i + 1."""

    hidden: Any  # float16[rows, streams, width]
    tokens: Any  # int32[rows]
    position: Any
    next_hidden: Any


def choose_vocabulary(conversations: Sequence[Conversation], vocab: int, size: int) -> np.ndarray:
    """The tokens that occur in the most conversations. Of equals the lower id wins: BPE numbers common tokens first."""
    counts = np.bincount(np.concatenate([np.union1d(c.tokens, c.greedy) for c in conversations]), minlength=vocab)
    return np.sort(np.argsort(-counts, kind="stable")[:size]).astype(np.int32)


def draw_sequence(conversations: Sequence[Conversation], rows: int, rng: np.random.Generator) -> Sequences:
    """Random conversations end to end, like the turns of a chat. Gaps between them show the layer distant keys."""
    parts: list[Sequences] = []
    start = 0
    while (missing := rows - sum(len(part.tokens) for part in parts)) > 0:
        tokens, hidden, _, _ = conversations[int(rng.integers(len(conversations)))]
        count = min(missing, len(tokens) - 1)
        parts.append(Sequences(hidden[:count], tokens[1 : count + 1], start + np.arange(count), hidden[1 : count + 1]))
        start += count + int(rng.integers(2) * rng.integers(_LONGEST_GAP))
    return Sequences(*map(np.concatenate, zip(*parts, strict=True)))


def fit(
    checkpoint: Checkpoint, conversations: Sequence[Conversation], vocabulary: np.ndarray, recipe: Recipe
) -> Tensors:
    rng = np.random.default_rng(recipe.seed)
    head, names = load_draft_head(checkpoint, initial_tensors(checkpoint, recipe.ffn_width, recipe.seed), vocabulary)
    graph, trained, frozen = nnx.split(head, TRAINED, ...)  # type: ignore[misc]
    model_head = load_model_head(checkpoint, vocabulary)
    spread = draw_sequence(conversations, 4096, rng).hidden.astype(np.float32).std(0)
    optimizer = _optimizer(recipe)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        trained: Any, state: optax.OptState, frozen: Any, model_head: Head, batch: Sequences, key: Array
    ) -> tuple[Any, optax.OptState, Array]:
        def loss(trained: Any, rows: Sequences, key: Array) -> tuple[Array, Array]:
            return _loss(nnx.merge(graph, trained, frozen), model_head, rows, key, spread, recipe)

        def add(total: Any, each: tuple[Sequences, Array]) -> tuple[Any, Array]:
            gradient, figures = jax.grad(loss, has_aux=True)(trained, *each)
            return optax.tree.add_scale(total, 1 / recipe.batch, gradient), figures

        keys = jax.random.split(key, recipe.batch)
        gradient, figures = jax.lax.scan(add, optax.tree.zeros_like(trained), (batch, keys))
        updates, state = optimizer.update(gradient, state, trained)
        return optax.apply_updates(trained, updates), state, figures.mean(0)

    # A step returns arrays that are committed to the device. With any others at first, it would compile twice.
    trained, state = jax.device_put((trained, optimizer.init(trained)), jax.tree.leaves(trained)[0].device)
    recent = []
    for number in range(1, recipe.steps + 1):
        drawn = [draw_sequence(conversations, recipe.sequence, rng) for _ in range(recipe.batch)]
        batch = Sequences(*map(np.stack, zip(*drawn, strict=True)))
        key = jax.random.key(rng.integers(1 << 31))
        trained, state, figures = step(trained, state, frozen, model_head, batch, key)
        recent.append(np.asarray(figures))
        if not np.isfinite(recent[-1]).all():
            raise StrataError(f"training diverged at step {number}; lower --learning-rate")
        if number % _REPORT_EVERY == 0:
            means = np.mean(recent[-_REPORT_EVERY:], 0)
            logger.info("step %d: divergence %.3f, state error %.3f, same best token %.3f", number, *means)
    return dict(zip(names, jax.device_get(jax.tree.leaves(trained)), strict=True))


def _optimizer(recipe: Recipe) -> optax.GradientTransformation:
    """Muon for the matrices and Adam for the norms. The rate rises for a few steps, then falls to zero."""
    warmup = recipe.steps // 50
    rate = optax.join_schedules(
        [
            optax.linear_schedule(recipe.learning_rate / 10, recipe.learning_rate, warmup),
            optax.linear_schedule(recipe.learning_rate, 0, recipe.steps - warmup),
        ],
        [warmup],
    )
    muon = optax.contrib.muon(rate, beta=0.9, weight_decay=recipe.weight_decay, adam_b2=0.99)
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def _loss(
    head: DraftHead, model_head: Head, rows: Sequences, key: Array, spread: Array, recipe: Recipe
) -> tuple[Array, Array]:
    """A chained draft starts from the layer's own state, so that state must be near the model's, and may be noisy."""
    noisy = rows.hidden + recipe.noise * spread * jax.random.uniform(
        key, rows.hidden.shape, minval=-(3**0.5), maxval=3**0.5
    )
    hidden, logits = read_sequence(head, noisy, rows.tokens, rows.position)
    wanted_hidden = jnp.asarray(rows.next_hidden, jnp.float32)
    wanted = model_logits(model_head, wanted_hidden)
    divergence = optax.losses.kl_divergence_with_log_targets(*map(jax.nn.log_softmax, (logits, wanted))).mean()
    error = jnp.mean((hidden - wanted_hidden) ** 2) / jnp.mean(spread**2)
    same = jnp.mean(logits.argmax(-1) == wanted.argmax(-1))
    return divergence + recipe.state_weight * error, jnp.stack([divergence, error, same])
