"""Runners with absl flags: `python -m experiments.NAME --help`."""
