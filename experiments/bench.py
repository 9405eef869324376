"""`strata_jax.runners.bench`, under its name in the checkout."""

from strata_jax.runners.bench import *  # noqa: F403
from strata_jax.runners.bench import COMMAND

if __name__ == "__main__":
    COMMAND.run_as_script()
