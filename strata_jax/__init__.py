"""Runs large quantised mixture-of-experts models from GGUF files, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from strata_jax.errors import StrataError

if TYPE_CHECKING:
    from strata_jax.decoding.own_proposer import Proposer, ProposerInputs
    from strata_jax.engine.engine import Engine
    from strata_jax.engine.handles import Handle, Stream
    from strata_jax.engine.load_model import load_model
    from strata_jax.engine.results import Finished, Result, Score, Token

__all__ = [
    "Engine",
    "Finished",
    "Handle",
    "Proposer",
    "ProposerInputs",
    "Result",
    "Score",
    "StrataError",
    "Stream",
    "Token",
    "load_model",
]

_MODULES = {  # the others are in engine.results
    "Engine": "engine.engine",
    "Handle": "engine.handles",
    "Stream": "engine.handles",
    "Proposer": "decoding.own_proposer",
    "ProposerInputs": "decoding.own_proposer",
    "load_model": "engine.load_model",
}


def __getattr__(name: str) -> Any:
    """JAX is imported on first use, so that reading a header or refusing a flag is quick."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("strata-jax")
    if name in __all__:
        return getattr(importlib.import_module(f"strata_jax.{_MODULES.get(name, 'engine.results')}"), name)
    raise AttributeError(f"module 'strata_jax' has no attribute {name!r}")
