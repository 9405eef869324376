import pytest

from strata_jax import Engine
from strata_jax.checkpoint.sidecar import PACKAGED_HEADS
from strata_jax.runners import texts
from strata_jax.runners.acceptance import Acceptance
from strata_jax.runners.draft_training.prompts import HELD_OUT


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_drafts_with_the_packaged_head_by_default():
    """The head is also a file of format version 1, which every later release must read."""
    assert sum(path.stat().st_size for path in PACKAGED_HEADS.iterdir()) <= 8e6
    shape = {"max_context": 512, "reuse": False}  # that of docs/first-generation.ipynb, whose programs are compiled
    with Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct", spec=2, suffix_draft=0, **shape) as engine:
        drafts = Acceptance.of([engine.chat(chat, max_new_tokens=48) for chat in texts.chats(str(HELD_OUT))[::12]])
    assert drafts.offered[0] > 100
    assert drafts.shares[0] >= 0.3
