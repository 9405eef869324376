"""The tests that are meant to meet the compiler as users have it do so."""

import os
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src import compiler

from tests import compiler_effort, file_groups
from tests.compiler_effort import Effort

PRINT_THE_LEVEL = """
from jaxlib.xla_client import CompileOptions
print(CompileOptions().executable_build_options.debug_options.xla_backend_optimization_level)
"""


def level_in_a_child(environment):
    return int(subprocess.check_output([sys.executable, "-c", PRINT_THE_LEVEL], env=environment))


def test_the_users_effort_is_xlas_default():
    assert level_in_a_child(os.environ | {"XLA_FLAGS": ""}) == Effort.AS_FOR_USERS


def test_an_effort_reaches_the_compiler_here_and_in_a_child():
    if not compiler_effort.is_chosen_here():
        pytest.skip("XLA_FLAGS or a GPU decides the effort")
    with mock.patch.object(compiler, "compile_or_get_cached", wraps=compiler.compile_or_get_cached) as compiled:
        jax.jit(lambda x: x + 1)(1.0)
    _backend, _program, _devices, options, *_ = compiled.call_args.args
    assert options.executable_build_options.debug_options.xla_backend_optimization_level == Effort.LEAST
    assert level_in_a_child(os.environ) == Effort.LEAST


def test_every_listed_file_exists(pytestconfig):
    listed = [path for group in file_groups.GROUPS for path in group]  # the tests of rounding are among them
    assert [path for path in listed if not (pytestconfig.rootpath / path).exists()] == []
