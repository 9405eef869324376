import pytest

from tests.engine.support import PLAIN, PROMPT, SAMPLED, load, narrow_flash


@pytest.fixture(scope="session")
def flash(tiny_model):
    return narrow_flash(tiny_model)


@pytest.fixture(scope="module")
def engine(flash):
    with load(flash, suffix_draft=0) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def reply(flash):
    """40 tokens after `PROMPT` under `SAMPLED`, by plain decoding."""
    with load(flash, **PLAIN) as plain:
        return plain.generate(PROMPT, max_new_tokens=40, **SAMPLED)
