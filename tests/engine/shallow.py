"""A Flash-Next of two layers that still has every kind of state. Each kind of layer costs a program for every pool.

Unlike `write_shallow_flash`'s model it ends with attention, so that a later stage has pages on which the bits depend.
On a GPU the tests keep the preset, as the kernels take no smaller sizes.
"""

import functools
import shutil

from tests.checkpoint.files import SMALL, load_gguf, save_gguf
from tests.engine.support import HAS_GPU, SECOND

SPLIT = {"layer_split": 2 if HAS_GPU else 1, "split_device": SECOND}  # only the second stage has attention
_KEPT = {"blk.1": "blk.0", "blk.3": "blk.1", "blk.4": "blk.2"}  # DeltaNet with n-grams, attention, and the draft head
_LEFT_OUT = ("blk.0.", "blk.2.")  # DeltaNet alone


@functools.cache
def shallow_model(tiny_model, **sizes):
    whole = tiny_model("tiny-qwen4exp", f32=True, **SMALL | sizes)
    folder = shutil.copytree(whole.parent, whole.parent.with_suffix(".shallow"))  # with any encoder
    metadata, arrays = load_gguf(whole)
    metadata |= {
        "qwen4exp.block_count": 3,
        "qwen4exp.full_attention_interval": 2,
        "qwen4exp.attention.compress_ratios": [0, 4, 4],
        "qwen4exp.ple.layers": [0],
    }

    def renumbered(name):
        block = name[: len("blk.0")]
        return name.replace(block, _KEPT.get(block, block))

    kept = {renumbered(name): array for name, array in arrays.items() if not name.startswith(_LEFT_OUT)}
    return save_gguf(folder / whole.name, metadata, kept)
