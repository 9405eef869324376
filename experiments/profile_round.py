"""`strata_jax.runners.profile_round`, under its name in the checkout."""

from strata_jax.runners.profile_round import *  # noqa: F403
from strata_jax.runners.profile_round import COMMAND

if __name__ == "__main__":
    COMMAND.run_as_script()
