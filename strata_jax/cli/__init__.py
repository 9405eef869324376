"""The `strata-jax` command. A command's module is imported only to run it, so help and refusals need no JAX."""
