"""Runs `python -m MODULE` in a fork of a process that has JAX imported already, which saves seconds each time."""

import contextlib
import io
import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run_module(module, *words):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["strata_jax.model", "strata_jax.text"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(run_here, module, list(map(str, words))).result()


def run_here(module, words):
    sys.argv, status = [module, *words], 0
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as ended:
            status = ended.code or 0
    return Outcome(status, out.getvalue(), err.getvalue())
