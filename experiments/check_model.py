"""`strata_jax.runners.check_model`, under its name in the checkout."""

from strata_jax.runners.check_model import *  # noqa: F403
from strata_jax.runners.check_model import COMMAND

if __name__ == "__main__":
    COMMAND.run_as_script()
