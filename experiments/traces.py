"""`strata_jax.runners.traces`, under its name in the checkout."""

from strata_jax.runners.traces import *  # noqa: F403
