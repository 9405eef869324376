import subprocess
import sys

import pytest

# Prints the MiB that a thread's finished work leaves resident. The first large block teaches glibc to keep them.
PROGRAM = """
import sys, threading, psutil
from strata_jax.placement import ram
from strata_jax.server import memory

def work():
    b"x" * (24 << 20)

work()
if sys.argv[1] == "True":
    memory.limit_spare_memory()
before = psutil.Process().memory_info().rss
thread = threading.Thread(target=work)
thread.start()
thread.join()
ram.return_free_memory()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.parametrize(("limited", "kept"), [(True, False), (False, True)])
def test_a_thread_keeps_no_memory_that_it_has_freed(limited, kept, monkeypatch):
    for name in ("GLIBC_TUNABLES", "LD_PRELOAD", "PYTHONMALLOC"):  # scripts/test tunes or replaces glibc's malloc
        monkeypatch.delenv(name, raising=False)
    done = subprocess.run([sys.executable, "-c", PROGRAM, str(limited)], capture_output=True, text=True, check=True)
    assert (int(done.stdout) > 12) == kept
