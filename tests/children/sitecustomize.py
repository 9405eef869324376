"""Python runs this at the start of the tests' child processes, as conftest.py puts its folder on their path."""

import atexit
import gc

gc.set_threshold(50_000, 20, 100)  # importing and tracing make objects by the million, and few are garbage in cycles
atexit.register(gc.freeze)  # or the last collections would walk them all, for a quarter of a second
