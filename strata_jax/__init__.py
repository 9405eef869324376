"""Runs large quantised mixture-of-experts models from GGUF files, in JAX."""

from strata_jax.errors import StrataError

__all__ = ["StrataError"]
