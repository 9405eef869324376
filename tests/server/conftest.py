import pytest

from strata_jax import Engine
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


@pytest.fixture
def prompts(monkeypatch, scripted_engine):
    """The text of each prompt that reaches the scripted engine."""
    seen, submit = [], scripted_engine.submit

    def note(ids, **options):
        seen.append("".join(map(scripted_engine.tokenizer.token_text, ids)))
        return submit(ids, **options)

    monkeypatch.setattr(scripted_engine, "submit", note)
    return seen


@pytest.fixture
def scripted(scripted_engine):
    with serving(scripted_engine) as site:
        yield site
