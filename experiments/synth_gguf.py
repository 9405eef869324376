"""`strata_jax.runners.synth_gguf`, under its name in the checkout."""

from strata_jax.runners.synth_gguf import *  # noqa: F403
from strata_jax.runners.synth_gguf import COMMAND

if __name__ == "__main__":
    COMMAND.run_as_script()
