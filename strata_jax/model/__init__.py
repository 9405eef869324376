"""The Flax NNX modules: one decoder assembled from a config, the draft head and the picture encoder."""

from strata_jax.model.decoder import Decoder, Embedding, Head, Layer, LayerState
from strata_jax.model.draft_head import DraftHead
from strata_jax.model.encoder import Encoder, Patches
from strata_jax.model.linear import Expert, Linear, RoutedExperts
from strata_jax.model.mixers import StateShape
from strata_jax.model.model import FLOAT_PARAMS, Model
from strata_jax.model.picture_rows import GivenEmbeddings, PictureSpans, Rotary, rotary_positions
from strata_jax.model.residual import Residual
from strata_jax.model.step import Step
from strata_jax.model.weights import Loader, Source

__all__ = [
    "FLOAT_PARAMS",
    "Decoder",
    "DraftHead",
    "Embedding",
    "Encoder",
    "Expert",
    "GivenEmbeddings",
    "Head",
    "Layer",
    "LayerState",
    "Linear",
    "Loader",
    "Model",
    "Patches",
    "PictureSpans",
    "Residual",
    "Rotary",
    "RoutedExperts",
    "Source",
    "StateShape",
    "Step",
    "rotary_positions",
]
