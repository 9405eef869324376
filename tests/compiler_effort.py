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
    SOME = 1  # compiles in 70 to 90% of the time
    AS_FOR_USERS = 3


# The first match counts, and the other tests get SOME.
# Bits may differ between efforts, so tests that share a result through a fixture need the same one.
BY_PATH = {
    # Exactness, invariance and goldens, which the compiler's rounding could break.
    "tests/engine/test_exactness.py": Effort.AS_FOR_USERS,
    "tests/engine/test_goldens.py": Effort.AS_FOR_USERS,
    "tests/engine/test_invariant.py": Effort.AS_FOR_USERS,
    "tests/engine/test_cpu_arithmetic.py": Effort.AS_FOR_USERS,
    "tests/pallas_kernels/test_cpu_product.py": Effort.AS_FOR_USERS,
    "tests/pallas_kernels/test_invariance.py": Effort.AS_FOR_USERS,
    # Programs that run only a few times.
    "tests/checkpoint/": Effort.LEAST,
    "tests/decoding/": Effort.LEAST,
    "tests/engine/test_adapter_off.py": Effort.LEAST,
    "tests/engine/test_disk.py": Effort.LEAST,
    "tests/engine/test_draft_heads.py": Effort.LEAST,
    "tests/engine/test_executors.py": Effort.LEAST,
    "tests/engine/test_interface.py": Effort.LEAST,
    "tests/engine/test_on_kernels.py": Effort.LEAST,
    "tests/engine/test_own_proposer.py": Effort.LEAST,
    "tests/engine/test_pages.py": Effort.LEAST,
    "tests/engine/test_pictures.py": Effort.LEAST,
    "tests/engine/test_reuse_dir.py": Effort.LEAST,
    "tests/engine/test_small_card.py": Effort.LEAST,
    "tests/experiments/test_cache_curve.py": Effort.LEAST,
    "tests/experiments/test_train_draft_head.py": Effort.LEAST,
    "tests/model/": Effort.LEAST,
    "tests/pallas_kernels/": Effort.LEAST,
    "tests/placement/test_expert_cache.py": Effort.LEAST,
    "tests/placement/test_prepared_experts.py": Effort.LEAST,
    "tests/stored/": Effort.LEAST,
}

_in_use = None
_jaxs_options = compiler.get_compile_options


def of(test):
    runs_a_real_model = any(hub.names_weights(*mark.args, **mark.kwargs) for mark in test.iter_markers("hub"))
    if runs_a_real_model:  # which takes longer than compiling it
        return Effort.AS_FOR_USERS
    return next((effort for start, effort in BY_PATH.items() if test.nodeid.startswith(start)), Effort.SOME)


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
