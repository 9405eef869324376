import hashlib
import subprocess
import sys

import numpy as np
import pytest

from strata_jax.checkpoint import dequantize, open_checkpoint
from strata_jax.checkpoint.quants import READABLE_TYPES
from strata_jax.errors import StrataError
from strata_jax.runners.synth_gguf import generate, random_blocks
from tests.checkpoint.files import GOLDEN, PRESETS


@pytest.mark.parametrize("f32", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_files_are_those_that_the_goldens_were_made_from(tmp_path, preset, f32):
    golden = np.load(GOLDEN / f"{preset}{'-f32' * f32}.npz")
    assert hashlib.sha256(generate(preset, tmp_path / "m.gguf", f32=f32).read_bytes()).hexdigest() == golden["sha256"]


@pytest.mark.parametrize("type", READABLE_TYPES)
def test_random_blocks_have_the_rms_asked_for(type):
    values = dequantize(random_blocks(np.random.default_rng(0), type, 1024, 0.06), type)
    assert 0.05 < np.sqrt(np.mean(values**2)) < 0.075


@pytest.mark.parametrize("overrides", [{"layer": 8}, {"up": "Q9"}, {"layers": "Q4_0"}, {"ffn": 100}])
def test_a_bad_override_is_refused(tmp_path, overrides):
    with pytest.raises(StrataError, match=r"cannot set|do not fit"):
        generate("tiny-qwen35", tmp_path / "m.gguf", overrides=overrides)
    assert not list(tmp_path.iterdir())


def test_the_runner_takes_flags(tmp_path):
    arguments = ["tiny-qwen35", tmp_path / "m.gguf", "--mtp=none", "--set=layers=1,up=IQ3_S"]
    subprocess.run([sys.executable, "-m", "experiments.synth_gguf", *arguments], cwd=GOLDEN.parents[1], check=True)
    model = open_checkpoint(tmp_path / "m.gguf")
    assert (model.config.layers, model.tensors["blk.0.ffn_up"].type, model.draft) == (1, "IQ3_S", None)
