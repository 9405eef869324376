"""The runners' models, which the manual's commands use too. Each has one shape, so that its programs compile once."""

from tests.checkpoint.files import SMALL
from tests.engine.support import HAS_GPU

SHAPE = {"max_context": 240, "prefill": 32}
SHAPE_FLAGS = [f"--{name}={value}" for name, value in SHAPE.items()]


def moe_model(tiny_model, seed=0):
    """It has a draft head and one kind of layer. A CPU gets floats, as it would widen others at each of many loads."""
    sizes = {} if HAS_GPU else SMALL | {"vocab": 1024, "experts": 16, "used": 4, "ffn": 32}
    return tiny_model("tiny-qwen35moe", layers=3, seed=seed, f32=not HAS_GPU, **sizes)


def one_layer_model(tiny_model, seed=0):
    """For runners that compare logits. Its layer has attention, and so a K/V cache."""
    return tiny_model("tiny-qwen3moe", f32=True, seed=seed, **SMALL | {"layers": 1, "vocab": 1024})


def model_to_train_for(tiny_model, preset):
    """It has no draft head. Only Flash-Next's keeps its experts."""
    sizes = SMALL | {"vocab": 512} | ({} if preset == "tiny-qwen4exp" else {"experts": 0})
    return tiny_model(preset, mtp="none", f32=True, **sizes)
