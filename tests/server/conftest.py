import pytest

from strata_jax import Engine
from strata_jax.engine import loading
from strata_jax.options import LoadOptions
from tests.server.models import SHAPE, agent_model, random_model, scripted_model
from tests.server.support import serving


@pytest.fixture(scope="session")
def site(tiny_model):
    """Random weights. The expert cache sizes itself, under a limit at which prompts must borrow its slots."""
    path, options = random_model(tiny_model), LoadOptions.of(**SHAPE)
    limit = loading.plan_for(loading.open_model(path, options), options).total("cpu:0")
    with Engine.load(path, **SHAPE | {"expert_cache": "auto", "vram_limit": limit}) as engine, serving(engine) as site:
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
def scripted(scripted_engine):
    with serving(scripted_engine) as site:
        yield site
