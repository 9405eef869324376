"""Models of Flash-Next in two layers that still have every kind of state. Each kind of layer costs its own programs.

They leave out the plain DeltaNet layers, as the one with the n-gram table does all that those do.
On a GPU the tests keep the preset, as the kernels take no smaller sizes.
"""

import dataclasses
import functools
import shutil

from strata_jax.runners import synth_gguf, synth_model, synth_presets
from tests.checkpoint.files import SMALL, load_gguf, save_gguf
from tests.engine.support import HAS_GPU, NARROW, SECOND

SPLIT = {"layer_split": 2 if HAS_GPU else 1, "split_device": SECOND}  # only the second stage has attention
_DELTANET, _ATTENTION, _DRAFT_HEAD = "blk.1", "blk.3", "blk.4"  # in the preset


def _renumbered(by_name, kept_blocks):
    """The tensors of those blocks, which are numbered in that order, and the tensors of no block."""
    result = {}
    for name, tensor in by_name.items():
        block = name[: len("blk.0")]
        if not block.startswith("blk."):
            result[name] = tensor
        elif block in kept_blocks:
            result[name.replace(block, f"blk.{kept_blocks.index(block)}")] = tensor
    return result


@functools.cache
def shallow_model(tiny_model, **sizes):
    """In float32. It ends with attention, so that a later stage has pages on which the bits depend."""
    whole = tiny_model("tiny-qwen4exp", f32=True, **SMALL | sizes)
    folder = shutil.copytree(whole.parent, whole.parent.with_suffix(".shallow"))  # with any encoder
    metadata, arrays = load_gguf(whole)
    metadata |= {
        "qwen4exp.block_count": 3,
        "qwen4exp.full_attention_interval": 2,
        "qwen4exp.attention.compress_ratios": [0, 4, 4],
        "qwen4exp.ple.layers": [0],
    }
    return save_gguf(folder / whole.name, metadata, _renumbered(arrays, [_DELTANET, _ATTENTION, _DRAFT_HEAD]))


def write_shallow_flash(path):
    """With the sizes and the quantised types of `narrow_flash`. It begins with attention."""
    preset = dataclasses.replace(synth_presets.PRESETS["tiny-qwen4exp"], **NARROW)
    whole = {name: (shape, kind) for name, shape, kind in synth_model.model_entries(preset, "inside")}
    kept = _renumbered(whole, [_ATTENTION, _DELTANET, _DRAFT_HEAD])
    keys = synth_model.model_keys(preset, mtp=True) | {
        "qwen4exp.block_count": 3,
        "qwen4exp.attention.recurrent_layers": [0, 1, 0],
        "qwen4exp.attention.compress_ratios": [4, 0, 4],
    }
    synth_gguf.write_gguf(path, keys, [(name, shape, kind) for name, (shape, kind) in kept.items()], seed=0)
    return path
