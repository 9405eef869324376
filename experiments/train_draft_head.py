"""`strata_jax.runners.train_draft_head`, under its name in the checkout."""

from strata_jax.runners.train_draft_head import *  # noqa: F403
from strata_jax.runners.train_draft_head import COMMAND

if __name__ == "__main__":
    COMMAND.run_as_script()
