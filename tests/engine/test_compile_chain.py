"""A chunk's layers compile side by side, and their first calls then compile nothing."""

import threading

import jax
import numpy as np

from strata_jax.runtime.programs import bind, compile_chain
from tests.engine.support import watching_compilations


def widen(weight, x, calls):
    return x @ weight, calls + 1


def shift(weight, x, calls):
    return x + weight[0], calls + 1


def test_each_kind_of_program_is_compiled_once_and_at_the_same_time(monkeypatch):
    weight, x, *states = jax.device_put(
        [np.ones((2, 3), "f"), np.ones((1, 2), "f"), *np.zeros((3, 1))], jax.devices()[-1]
    )
    programs = [bind(function, weight, donate=(2,)) for function in (widen, shift, shift)]
    both = threading.Barrier(2, timeout=60)

    def meeting(lowered, real=jax.stages.Lowered.compile):
        both.wait()
        return real(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", meeting)
    compile_chain(programs, lambda number, carried: (carried, states[number]), x)
    with watching_compilations() as events:
        for program, state in zip(programs, states, strict=True):
            x, _ = program(x, state)
    assert events == [] and x.tolist() == [[4, 4, 4]]
