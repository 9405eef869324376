import dataclasses

import pytest

from experiments.scripted_server import ScriptedEngine
from strata_jax import Engine
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.vocabulary import CONTROL
from strata_jax.text import PictureLimits
from tests.server.models import SHAPE, agent_model, random_model, scripted_model
from tests.server.support import serving


@pytest.fixture(scope="session")
def site(tiny_model):
    """Random weights."""
    with Engine.load(random_model(tiny_model), **SHAPE) as engine, serving(engine) as site:
        yield site


@pytest.fixture(scope="session")
def scripted_engine(tiny_model):
    """For tests that start a server of their own."""
    with Engine.load(scripted_model(tiny_model), **SHAPE) as engine:
        yield engine


@pytest.fixture(scope="session")
def agent_site(tiny_model):
    with Engine.load(agent_model(tiny_model), **SHAPE) as engine, serving(engine) as site:
        yield site


class Puppet(ScriptedEngine):
    """Says `reply` at once, and keeps the text of its prompts and the last one's pictures. It needs no model."""

    def __init__(self, vocabulary, **more):
        super().__init__(vocabulary, self._answer, max_context=4000, **more)
        self.reply, self.prompts, self.pictures = "Hi.", [], []

    def submit(self, prompt, **request):
        self.pictures = [placed.picture for placed in getattr(prompt, "pictures", ())]
        return super().submit(prompt, **request)

    def _answer(self, prompt):
        self.prompts.append(prompt)
        return "Hm.</think>" * prompt.endswith("<think>\n") + self.reply


@pytest.fixture(scope="session")
def vocabulary(tiny_model):
    return open_checkpoint(random_model(tiny_model)).vocabulary


@pytest.fixture
def puppet(vocabulary):
    return Puppet(vocabulary)


@pytest.fixture
def seeing_puppet(vocabulary):
    """A picture whose sides are multiples of 32 keeps its size."""
    added = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokens, types = [*vocabulary.tokens, *added], [*vocabulary.token_types, *[CONTROL] * len(added)]
    words = dataclasses.replace(vocabulary, tokens=tokens, token_types=types)
    return Puppet(words, picture_limits=PictureLimits(least_tokens=1))


@pytest.fixture(scope="session")
def _puppet_site(vocabulary):
    with serving(Puppet(vocabulary)) as site:
        yield site


@pytest.fixture
def stage(_puppet_site):
    """A server over a puppet."""
    _puppet_site.engine.reply, _puppet_site.engine.prompts = "Hi.", []
    return _puppet_site


@pytest.fixture
def prompts(monkeypatch, scripted_engine):
    """The text of each prompt that reaches the scripted engine."""
    seen, submit = [], scripted_engine.submit

    def note(prompt, **options):
        seen.append("".join(map(scripted_engine.tokenizer.token_text, scripted_engine.encode(prompt))))
        return submit(prompt, **options)

    monkeypatch.setattr(scripted_engine, "submit", note)
    return seen


@pytest.fixture(scope="session")
def scripted(scripted_engine):
    with serving(scripted_engine) as site:
        yield site
