import pytest

from tests.engine.shallow import write_shallow_flash
from tests.engine.support import HAS_GPU, PLAIN, PROMPT, SAMPLED, load, narrow_flash


@pytest.fixture(scope="session")
def flash(tiny_model):
    return narrow_flash(tiny_model)


@pytest.fixture(scope="session")
def shallow_flash(tiny_model, tmp_path_factory):
    """For the tests with the users' compiler, which share no program with the others. A GPU takes the whole preset."""
    if HAS_GPU:
        return narrow_flash(tiny_model)
    return write_shallow_flash(tmp_path_factory.mktemp("model") / "shallow.gguf")


@pytest.fixture(scope="module")
def engine(flash):
    with load(flash, suffix_draft=0) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reply(flash):
    """40 tokens after `PROMPT` under `SAMPLED`, by plain decoding, and with the bits of this file's compiler effort."""
    with load(flash, **PLAIN) as plain:
        return plain.generate(PROMPT, max_new_tokens=40, **SAMPLED)
