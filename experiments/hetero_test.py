"""`strata_jax.runners.hetero_test`, under its name in the checkout."""

from strata_jax.runners.hetero_test import *  # noqa: F403
from strata_jax.runners.hetero_test import COMMAND

if __name__ == "__main__":
    COMMAND.run_as_script()
