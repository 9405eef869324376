import functools

import pytest

from strata_jax.runners.synth_gguf import generate
from tests.checkpoint.files import SMALL


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """small(preset, **options): the path of a float32 model of about a megabyte. Do not edit it."""

    @functools.cache
    def make(preset="tiny-qwen4exp", *, seed=0, mtp="inside", **sizes):
        sizes = SMALL | ({"experts": 0} if preset == "tiny-qwen35" else {}) | sizes
        path = tmp_path_factory.mktemp("small") / f"{preset}.gguf"
        return generate(preset, path, seed=seed, mtp=mtp, f32=True, overrides=sizes)

    return make
