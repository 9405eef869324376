import subprocess
import sys

# Prints how many full collections ran while a million objects were made, and how many of those a later one would walk.
PROGRAM = """
import contextlib, gc, sys
from strata_jax.server import memory

gc.set_threshold(700, 10, 10)  # Python 3.12's own
thresholds, before = gc.get_threshold(), gc.get_stats()[2]["collections"]
with memory.making_lasting_objects() if sys.argv[1] == "lasting" else contextlib.nullcontext():
    kept = [[] for _ in range(1_000_000)]
assert gc.get_threshold() == thresholds
print(gc.get_stats()[2]["collections"] - before, len(gc.get_objects()))
"""


def collections_and_objects(way):
    done = subprocess.run([sys.executable, "-c", PROGRAM, way], capture_output=True, text=True, check=True)
    return map(int, done.stdout.split())


def test_no_full_collection_walks_what_warming_up_makes():
    collections, objects = collections_and_objects("usual")
    assert collections > 0 and objects > 1_000_000
    collections, objects = collections_and_objects("lasting")
    assert collections == 0 and objects < 1000
