"""The runners that are installed as commands, and what they share. `experiments/` in the checkout has the others."""
