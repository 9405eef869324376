"""The Flax NNX modules: one decoder assembled from a config, and the draft head."""

from strata_jax.model.decoder import Decoder, Embedding, Head, Layer, LayerState
from strata_jax.model.draft_head import DraftHead
from strata_jax.model.linear import Expert, Linear, RoutedExperts
from strata_jax.model.mixers import StateShape
from strata_jax.model.model import FLOAT_PARAMS, Model
from strata_jax.model.residual import Residual
from strata_jax.model.step import Step
from strata_jax.model.weights import Loader, Source

__all__ = [
    "FLOAT_PARAMS",
    "Decoder",
    "DraftHead",
    "Embedding",
    "Expert",
    "Head",
    "Layer",
    "LayerState",
    "Linear",
    "Loader",
    "Model",
    "Residual",
    "RoutedExperts",
    "Source",
    "StateShape",
    "Step",
]
