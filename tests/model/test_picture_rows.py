"""Rotary positions and given embeddings on the engine's path, which reads windows into caches."""

import chex
import jax
import numpy as np
import pytest

from pallas_kernels.attention import with_own_pages
from pallas_kernels.rows import TILE, Rows
from strata_jax.checkpoint import open_checkpoint
from strata_jax.model import Decoder, DraftHead, GivenEmbeddings, LayerState, Loader, Rotary, Source, StateShape, Step
from strata_jax.model.mixers import Attention
from tests.checkpoint.files import GOLDEN, SMALL
from tests.model.support import assert_close, golden, quick_jit, through_layers

WANTED, PAD = golden("sees-qwen4exp"), 2
IDS, POSITIONS = WANTED["ids"], WANTED["positions"].astype(np.int32)
AS_TEXT = np.repeat(np.arange(len(IDS), dtype=np.int32)[:, None], 3, 1)


def rows_from(start, count=TILE):
    """The recurrent state lags by a window."""
    return Rows.of(TILE, *np.int32([[0], [count], [start], [max(start - TILE, 0)]]))


@quick_jit
def window(decoder, states, recent, rows, rotary, given):
    residual, step = decoder.embedding(recent, rows, None, rotary, given)
    residual, states, _ = through_layers(decoder, residual, states, None, step)
    return decoder.head(residual)[1], states


def in_windows(checkpoint, positions=None, features=None):
    """The logits of `IDS`, with `features` in place of the pads' embeddings."""
    source = Source(checkpoint.tensors, widen=True)
    table = checkpoint.tensors["per_layer_token_embd"].read()
    decoder = Loader().load(Decoder(checkpoint.config, source, table=table), None)
    states, logits = with_own_pages(decoder.empty_state(StateShape(1, 256, "f32"))), []
    values = np.zeros((len(IDS), checkpoint.config.width), np.float32)
    is_given = (IDS == PAD) & (features is not None)
    values[is_given] = 0 if features is None else features
    for start in range(0, len(IDS), TILE):
        index = np.minimum(start + np.arange(TILE), len(IDS) - 1)
        earlier = index[:, None] - np.arange(3)
        recent, rows = np.where(earlier < 0, -1, IDS[earlier]), rows_from(start, min(TILE, len(IDS) - start))
        rotary = None if positions is None else Rotary.of(index, positions.__getitem__)
        given = None if positions is None else GivenEmbeddings(values[index], is_given[index])
        found, states = window(decoder, states, recent, rows, rotary, given)
        logits.append(found)
    return np.concatenate(logits)[: len(IDS)]


@pytest.mark.slow
def test_windows_give_transformers_logits_and_text_keeps_its_bits():
    checkpoint = open_checkpoint(GOLDEN / "sees-qwen4exp")
    assert_close(in_windows(checkpoint, POSITIONS, WANTED["features"]), WANTED["logits"])
    chex.assert_trees_all_equal(in_windows(checkpoint, AS_TEXT), in_windows(checkpoint))


@pytest.mark.slow
def test_the_kernels_turn_by_three_positions(tiny_model):
    """They differ from the reference by rounding, which is far less than what the positions change."""
    checkpoint = open_checkpoint(tiny_model("tiny-qwen4exp"))
    config = checkpoint.config
    x = np.random.default_rng(0).standard_normal((TILE, config.width), np.float32)

    def attended(implementation, positions):
        """Also returns the indexer's keys of the window's two blocks."""
        source = Source(checkpoint.tensors, implementation).at("blk.3.")
        attention = Loader().load(Attention(config, source, sparse=True), None)
        state = with_own_pages(attention.empty_state(StateShape(1, 256, "f32")))
        step = Step.of(config, rows_from(0), rotary=Rotary.of(np.arange(TILE), positions.__getitem__))
        output, (pages, _) = quick_jit(Attention.__call__)(attention, x, state, step)
        return output, pages.format.index_keys.read(pages.memory, 0)[0, :2]

    in_picture = POSITIONS[9:]
    results = attended("interpret", in_picture), attended("reference", AS_TEXT), attended("reference", in_picture)
    for by_kernels, as_text, wanted in zip(*results, strict=True):
        assert np.abs(by_kernels - wanted).max() < 0.01 < 0.1 < np.abs(as_text - wanted).max()


def test_the_draft_head_takes_given_rows_and_rotary_positions(tiny_model):
    checkpoint = open_checkpoint(tiny_model("tiny-qwen35", f32=True, **SMALL | {"layers": 1, "experts": 0}))
    draft, config = checkpoint.draft, checkpoint.config
    head = Loader().load(DraftHead(config, draft, Source(draft.tensors, widen=True, differentiable=True)), None)
    hidden = np.random.default_rng(0).standard_normal((TILE, 1, config.width), np.float32)
    tokens, index = np.arange(10, 10 + TILE), np.arange(TILE)

    @quick_jit
    def logits(head, tokens, positions, given):
        return head(
            hidden, tokens, LayerState(None, None), rows_from(0), rotary=Rotary(positions, positions), given=given
        ).logits

    rows = GivenEmbeddings(draft.embedding.values()[tokens], index % 2 == 0)
    plain = jax.device_get(logits(head, tokens, AS_TEXT[index], rows._replace(is_given=index < 0)))
    chex.assert_trees_all_equal(logits(head, np.where(rows.is_given, PAD, tokens), AS_TEXT[index], rows), plain)
    assert_close(logits(head, tokens, AS_TEXT[index] + np.int32([5, 0, 9]), rows), plain)  # only differences count
    assert np.abs(logits(head, tokens, POSITIONS[6 + index], rows) - plain).max() > 0.1
