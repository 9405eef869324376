"""What the tests of pictures and of conversations on disk share: one model and one shape, which compile once."""

import numpy as np

from strata_jax.text.pictures import Picture, PlacedPicture, Prompt
from tests.engine import support
from tests.engine.shallow import SPLIT, shallow_model

PAD = 1015
TWO_PAGES = {"max_context": 500, "batch": 2, "suffix_draft": 0}
SPLIT_WITH_A_CACHE = SPLIT | {"expert_cache": 64 if support.HAS_GPU else 16, "spec_adapt": True}


def seeing_model(tiny_model):
    """It has every kind of state. On a GPU it keeps the preset's sizes, as the kernels take no smaller ones."""
    if support.HAS_GPU:
        return tiny_model("tiny-qwen4exp", encoder="tiny")
    return shallow_model(tiny_model, encoder="tiny", vocab=1024, experts=16, ffn=32)


def load(model, **options):
    return support.load(model, **TWO_PAGES | options)


def picture(rows, columns, seed=0):
    return Picture(np.random.default_rng(seed).integers(256, size=(32 * rows, 32 * columns, 3), dtype=np.uint8))


def prompt_of(*parts):
    """From lists of ids, pictures, and prompts."""
    ids, placed = [], []
    for part in parts:
        if isinstance(part, Picture):
            part = Prompt([PAD] * part.tokens, (PlacedPicture(0, part),))
        elif isinstance(part, list):
            part = Prompt(part)
        placed += [each._replace(start=len(ids) + each.start) for each in part.pictures]
        ids += part.ids
    return Prompt(ids, tuple(placed))
