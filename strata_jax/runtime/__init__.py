"""Where the parts of a step run, and how their inputs get there. Begin with model_runner.py."""
