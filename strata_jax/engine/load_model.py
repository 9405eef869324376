"""Loads a model as a Flax module, for research."""

import functools
import math
import os
from typing import Any

import jax

from strata_jax.checkpoint import Checkpoint, open_checkpoint
from strata_jax.checkpoint.layout import TABLE
from strata_jax.compilation_cache import use_compilation_cache
from strata_jax.errors import StrataError
from strata_jax.files import user_path
from strata_jax.model import Loader, Model, Source
from strata_jax.model.model import Origin
from strata_jax.model.patches import forget_traces_if_patched
from strata_jax.model.serving import attach_pending
from strata_jax.model.weights import distinct
from strata_jax.options import LoadOptions
from strata_jax.placement.arithmetic import choose_arithmetic
from strata_jax.placement.devices import find, start_runtime, survey
from strata_jax.placement.report import format_size
from strata_jax.text import ChatTemplate, Tokenizer

_HALVES = ("F16", "BF16")
_WIDEN_UP_TO = 6 << 30  # bytes as float32


def pending_model(
    name: str, checkpoint: Checkpoint, *, quantize: str = "none", mmproj: str | None = None, widen: bool = False
) -> Model:
    """A model whose leaves know only their shapes, which is enough to lower a program."""
    halves = (each for key, each in checkpoint.tensors.items() if each.type in _HALVES and key != TABLE)
    small = 4 * sum(math.prod(each.shape) for each in halves) <= _WIDEN_UP_TO
    source = Source(checkpoint.tensors, widen=widen, differentiable=True, plain=("F32", *(_HALVES if small else ())))
    tokenizer = functools.cache(functools.partial(Tokenizer, checkpoint.vocabulary))
    template = functools.cache(lambda: ChatTemplate.of(checkpoint, tokenizer(), LoadOptions().image_max_tokens))
    origin = Origin(name, quantize, mmproj, checkpoint.tensors.get(TABLE), checkpoint, template, tokenizer)
    model = Model(origin, source)
    attach_pending(model, checkpoint)
    return model


def _lasting_name(name: str | os.PathLike[str]) -> str:
    """One that means the same after the working directory has changed."""
    return os.path.abspath(user_path(name)) if name != "none" and user_path(name).exists() else os.fspath(name)


def load_model(
    model: str | os.PathLike[str],
    *,
    lora: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    quantize: str = "none",
    widen: bool = False,
    device: int | str | None = None,
    compilation_cache: Any = "auto",
) -> Model:
    """The module that maps token ids to logits, with all its weights on one device.

    Args:
        model: a GGUF (any shard), a Hugging Face folder or a hub id, as for `Engine.load`.
        lora: the folder of an adapter in PEFT's layout.
        mmproj: a picture encoder's GGUF, or "none". Default: the model's own.
        quantize: q8_0, q4_0 or none; what safetensors matrices become as they are read.
        widen: hold every matrix as float32, so that all have gradients. Otherwise quantised ones stay quantised.
        device: such as 1, "gpu:1" or "cpu:0". Default: the first.
        compilation_cache: as for `Engine.load`, but auto is off among several `jax.distributed` processes.
    """
    options = LoadOptions.of(
        lora=lora, mmproj=mmproj, quantize=quantize, main_device=device, compilation_cache=compilation_cache
    )
    if not isinstance(model, str | os.PathLike):
        raise StrataError(f"the model must be a path or a hub id, not {model!r}")
    checkpoint = open_checkpoint(model, quantize=options.quantize, mtp="none", lora=options.lora, mmproj=options.mmproj)
    forget_traces_if_patched()
    start_runtime(cpu_devices=None)
    # Only the first process keeps its programs. On CPUs, a kept one then deadlocks with the others' fresh ones.
    among_processes = jax.process_count() > 1 and options.compilation_cache == "auto"
    use_compilation_cache("off" if among_processes else options.compilation_cache)
    devices = survey()
    place = devices[0] if device is None else find(devices, device, "device")
    choose_arithmetic(checkpoint.config, checkpoint.tensors, place, "reference")  # refuses what no arithmetic takes
    encoder_name = options.mmproj and _lasting_name(options.mmproj)
    pending = pending_model(
        _lasting_name(model), checkpoint, quantize=options.quantize, mmproj=encoder_name, widen=widen
    )
    needed = sum(each.nbytes for each in distinct(pending))
    if needed > place.free_bytes:
        raise StrataError(
            f"the weights take {format_size(needed)} and {place.name} has {format_size(place.free_bytes)} free. "
            "load_model holds them all on one device; Engine.load can leave experts in RAM, and has hooks and capture"
        )
    # Weights committed to a device would make a training step compile twice, as a new optimiser's state is not.
    return Loader().load(pending, None if device is None else place.device)
