"""How often a head, read from its file and run as the engine runs it, drafts the model's own best token."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import PAGE, with_own_pages
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import Checkpoint
from strata_jax.model import DraftHead, Loader, Source, StateShape
from strata_jax.runners.draft_training.replies import Conversation


class Agreement(NamedTuple):
    """Counts of drafts. A token outside the draft vocabulary is a miss."""

    offered: int
    in_vocabulary: int
    agreed: int


def load_head(checkpoint: Checkpoint) -> DraftHead:
    draft = checkpoint.draft
    assert draft is not None
    head = DraftHead(checkpoint.config, draft, Source(draft.tensors, widen=True))
    return Loader().load(head, jax.devices()[0])


def first_draft_logits(head: DraftHead, conversation: Conversation) -> np.ndarray:
    """float32[n - 1, draft vocabulary]: row i pairs the state at i with token i + 1."""
    count = len(conversation.tokens) - 1
    padding = (0, -count % PAGE)
    hidden = np.pad(conversation.hidden[:-1].astype(np.float32), (padding, (0, 0), (0, 0)))
    return np.asarray(_read_chunk(head, hidden, np.pad(conversation.tokens[1:], padding), count))[:count]


@jax.jit
def _read_chunk(head: DraftHead, hidden: Array, tokens: Array, count: Array) -> Array:
    size, zero = len(tokens), jnp.zeros(1, jnp.int32)
    rows = Rows.of(size, zero, zero + count, zero, zero, chunk=True)
    state = with_own_pages(head.layer.empty_state(StateShape(1, size, "f32")))
    return head(hidden, tokens, state, rows)[1]


def measure_agreement(checkpoint: Checkpoint, conversations: Sequence[Conversation]) -> Agreement:
    """Over every token of the replies but the first, which reading the prompt gives."""
    head = load_head(checkpoint)
    vocabulary = np.asarray(head.token_map)
    best = [first_draft_logits(head, each)[each.prompt_length - 1 :].argmax(-1) for each in conversations]
    drafts = vocabulary[np.concatenate(best)]
    wanted = np.concatenate([each.greedy[each.prompt_length :] for each in conversations])
    return Agreement(len(wanted), int(np.isin(wanted, vocabulary).sum()), int((drafts == wanted).sum()))
