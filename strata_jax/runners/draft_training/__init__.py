"""The parts of `experiments.train_draft_head`: prompts, the model's replies, the trainable layer, and fitting it."""
