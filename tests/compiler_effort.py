"""How hard LLVM works on a test's programs. Most are tiny and run a few times, so their time is the compiler's.

A level in XLA_FLAGS holds for every test, and with a GPU the compiler is left as it is.
"""

import enum
import gc
import os

import jax
from jax._src import compiler

from tests import hub

_FLAG = "--xla_backend_optimization_level"
_GIVEN_FLAGS = os.environ.get("XLA_FLAGS", "")


class Effort(enum.IntEnum):
    LEAST = 0  # compiles in about half the time, but a model's step takes two to six times as long
    AS_FOR_USERS = 3


# Exactness, invariance and goldens, which the compiler's rounding could break.
# Bits may differ between efforts, so these share no result with other files through a fixture.
TESTS_OF_ROUNDING = (
    "tests/engine/test_exactness.py",
    "tests/engine/test_goldens.py",
    "tests/engine/test_invariant.py",
    "tests/engine/test_cpu_arithmetic.py",
    "tests/pallas_kernels/test_cpu_product.py",
    "tests/pallas_kernels/test_invariance.py",
)
_NOTEBOOKS = "tests/test_notebooks.py"  # they share one kernel, and some have a real model

_in_use = None
_jaxs_options = compiler.get_compile_options


def of(test):
    """A real model takes longer to run than to compile."""
    runs_a_real_model = any(hub.names_weights(*mark.args, **mark.kwargs) for mark in test.iter_markers("hub"))
    is_listed = test.nodeid.startswith((*TESTS_OF_ROUNDING, _NOTEBOOKS))
    return Effort.AS_FOR_USERS if runs_a_real_model or is_listed else Effort.LEAST


def is_chosen_here():
    return _FLAG not in _GIVEN_FLAGS and jax.default_backend() == "cpu"


def use(effort):
    """In this process and in its children. Programs of another effort are forgotten."""
    global _in_use
    if effort == _in_use or not is_chosen_here():
        return
    _in_use = effort
    os.environ["XLA_FLAGS"] = f"{_GIVEN_FLAGS} {_FLAG}={effort}"
    compiler.get_compile_options = _options  # XLA has read this process's flags already
    jax.clear_caches()
    gc.unfreeze()  # conftest.py has frozen what those caches held


def _options(*arguments, **named):
    options = _jaxs_options(*arguments, **named)
    options.executable_build_options.debug_options.xla_backend_optimization_level = _in_use
    return options
