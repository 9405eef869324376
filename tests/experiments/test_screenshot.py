import contextlib
import os

import pytest

from experiments import screenshot
from experiments.engine_process import after_a_start
from strata_jax import Engine
from tests.server.models import SHAPE, seeing_model


class EngineInThisProcess(contextlib.AbstractContextManager):
    """In place of an `EngineProcess`, whose child would import and trace everything again."""

    def __init__(self, model, load):
        self._engine = Engine.load(model, **load)

    def wait_until_ready(self):
        pass

    def ask(self, use, *arguments):
        return use(self._engine, *arguments)

    def __exit__(self, *_):
        self._engine.close()


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_both_engines_answer_the_same_texts_with_the_same_bits(tiny_model, tmp_path, monkeypatch, together):
    """Its other targets are times."""
    monkeypatch.setattr(screenshot, "EngineProcess", EngineInThisProcess)
    monkeypatch.setattr(screenshot, "_REPLY_TOKENS", 12)
    model = str(seeing_model(tiny_model))
    screenshot.work(model, SHAPE, tmp_path, width=256, height=128, repeats=2, together=together)
    assert "| Text's bits | the same | the same | yes |" in (tmp_path / "report.md").read_text()


def process_and_reply(engine, prompt):
    return os.getpid(), engine.generate(prompt, max_new_tokens=4, ignore_eos=True).logprobs


@pytest.mark.slow
def test_an_engine_in_a_new_process_answers_as_one_here_does(moe, shape):
    load, prompt = shape | {"spec": 1, "suffix_draft": 0}, [1, 2, 3]
    child, reply = after_a_start(moe, load, process_and_reply, prompt)
    with Engine.load(moe, **load) as engine:
        assert reply == process_and_reply(engine, prompt)[1]
    assert child != os.getpid()
