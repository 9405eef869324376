"""Runs large quantised mixture-of-experts models from GGUF files, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from strata_jax.errors import StrataError

if TYPE_CHECKING:
    from strata_jax.engine.engine import Engine, Stream
    from strata_jax.engine.results import Result, Score

__all__ = ["Engine", "Result", "Score", "StrataError", "Stream"]


def __getattr__(name: str) -> Any:
    """JAX is imported on first use, so that reading a header or refusing a flag is quick."""
    if name in __all__:
        return getattr(importlib.import_module("strata_jax.engine.engine"), name)
    raise AttributeError(f"module 'strata_jax' has no attribute {name!r}")
