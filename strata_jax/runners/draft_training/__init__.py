"""The parts of `strata-jax train-head`: prompts, the model's replies, the trainable layer, and fitting it."""
