"""The runners' models, which the manual's commands use too. Each has one shape, so that its programs compile once."""

import jax

from tests.checkpoint.files import SMALL

SHAPE = {"max_context": 240, "prefill": 32}
SHAPE_FLAGS = [f"--{name}={value}" for name, value in SHAPE.items()]


def moe_model(tiny_model):
    """With `SHAPE`, it has the programs of the notebooks on placement and traces."""
    return tiny_model("tiny-qwen35moe")


def model_with_one_kind_of_layer(tiny_model):
    """For options that no other test has. On a GPU it keeps the preset's sizes, as the kernels take no smaller ones."""
    if jax.default_backend() != "cpu":
        return tiny_model("tiny-qwen35moe", layers=3)
    return tiny_model("tiny-qwen35moe", f32=True, **SMALL | {"layers": 3, "vocab": 1024, "experts": 16, "used": 4})


def model_to_train_for(tiny_model, preset):
    """It has no draft head. Only Flash-Next's keeps its experts."""
    sizes = SMALL | {"vocab": 512} | ({} if preset == "tiny-qwen4exp" else {"experts": 0})
    return tiny_model(preset, mtp="none", f32=True, **sizes)
