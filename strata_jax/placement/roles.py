"""Which device does what, and in which form it holds its weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pallas_kernels import attention, deltanet, hyper
from pallas_kernels.simt import Implementation
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions
from strata_jax.placement.devices import Capability, find

_WIDEN_UP_TO = 6 << 30  # bytes as float32; products are several times faster so on a CPU
_TABLE = "per_layer_token_embd"


@dataclass(frozen=True)
class Roles:
    stages: tuple[Capability, ...]
    drafter: Capability | None


@dataclass(frozen=True)
class Arithmetic:
    """It follows from the model and the kind of device alone, so placement never reaches it."""

    implementation: Implementation
    widen: bool
    reason: str


def _alike(one: Capability, other: Capability) -> bool:
    return (one.platform, one.kernels) == (other.platform, other.kernels)


def _split_devices(options: LoadOptions, devices: Sequence[Capability], main: Capability) -> list[Capability]:
    cuts = None if options.layer_split == "auto" else len(options.layer_split)
    if options.split_device is None:
        later = [each for each in devices if _alike(each, main) and each != main][:cuts]
        if len(later) < (cuts or 1):
            raise StrataError(
                f"--layer-split needs {(cuts or 1) + 1} {main.platform} devices that compute alike, and there are "
                f"{len(later) + 1}; --split-device {main.index} runs a later stage on the same one"
            )
        return later
    later = [find(devices, name, "--split-device") for name in options.split_device]
    if cuts not in (None, len(later)):
        raise StrataError(f"--layer-split makes {cuts} later stages, but --split-device names {len(later)}")
    for each in later:
        if not _alike(each, main):
            raise StrataError(
                f"--split-device {each.name} computes differently from {main.name}, which would change tokens"
            )
    return later


def assign_roles(options: LoadOptions, devices: Sequence[Capability], has_head: bool) -> Roles:
    role_flag = None if options.draft_device is None else f"--draft-device {options.draft_device}"
    role_flag = "--auto-roles" if options.auto_roles else role_flag
    main = devices[0] if options.main_device is None else find(devices, options.main_device, "--main-device")
    if options.layer_split not in (None, "none"):
        if role_flag:
            raise StrataError(
                f"--layer-split cannot go with {role_flag}: with a split, the drafter sits on the last stage"
            )
        stages = (main, *_split_devices(options, devices, main))
        return Roles(stages, stages[-1] if has_head else None)
    if options.split_device is not None:
        raise StrataError("--split-device needs --layer-split")
    drafter = main if options.draft_device is None else find(devices, options.draft_device, "--draft-device")
    if role_flag and not has_head:
        raise StrataError(f"{role_flag} needs a draft head, and this model has none; give one with --mtp")
    if options.auto_roles:
        if options.main_device is not None or options.draft_device is not None:
            raise StrataError("--auto-roles chooses the devices itself; drop --main-device and --draft-device")
        others = [each for each in devices if each.platform == main.platform and each != main]
        if not others:
            raise StrataError(f"--auto-roles needs two {main.platform} devices, and there is only {main.name}")
        drafter = max(others, key=lambda each: (each.kernels, each.free_bytes))
    return Roles((main,), drafter if has_head else None)


def needs_worker(device: Capability, devices: Sequence[Capability], choice: str, *, first_stage: bool) -> bool:
    """Whether a role runs in a process that sees only its device. `choice` is --device-processes.

    A process compiles for the architecture of the first GPU that it sees, whichever card then runs the program.
    """
    foreign = device.platform == "gpu" and device.compute_capability != devices[0].compute_capability
    if foreign and choice == "never":
        raise StrataError(
            f"--device-processes never: {device.name} has compute capability {device.compute_capability} and "
            f"{devices[0].name} has {devices[0].compute_capability}, and one process cannot compile for both. "
            "Leave the flag out, or hide a card with CUDA_VISIBLE_DEVICES"
        )
    return foreign or (choice == "always" and not first_stage)


def _matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: each for name, each in tensors.items() if len(each.shape) > 1 and name != _TABLE and "conv1d" not in name
    }


def _kernel_gap(config: ModelConfig, matrices: Mapping[str, Tensor]) -> str | None:
    heads, delta, indexer = config.attention, config.delta, config.indexer
    narrowest = min(heads.head_dim, indexer.dim) if indexer else heads.head_dim
    fits = {
        "rows whose length is not a multiple of 64": all(each.shape[-1] % 64 == 0 for each in matrices.values()),
        f"attention heads of {heads.head_dim}": heads.head_dim in attention.KERNEL_HEAD_DIMS,
        "so many query heads for each K/V head": heads.heads <= attention.KERNEL_GROUP * heads.kv_heads,
        f"RoPE over {heads.rope_dims} values": heads.rope_dims in (16, 32, 64, 128, 256)
        and heads.rope_dims <= narrowest,
        "this DeltaNet's heads": not delta
        or (delta.key_dim, delta.value_dim, delta.conv_taps) == (*[deltanet.KERNEL_DIM] * 2, deltanet.KERNEL_TAPS),
        "this indexer": not indexer
        or (indexer.dim in attention.KERNEL_HEAD_DIMS and indexer.heads <= 16 and indexer.budget < 16384),
        "this number of streams": config.streams in (1, hyper.KERNEL_STREAMS),
        "so many experts": not config.moe or (config.moe.experts <= 1024 and config.moe.used <= 16),
    }
    return next((gap for gap, holds in fits.items() if not holds), None)


def choose_arithmetic(
    config: ModelConfig, tensors: Mapping[str, Tensor], device: Capability, kernels: str
) -> Arithmetic:
    if config.indexer and config.indexer.block != attention.INDEX_BLOCK:
        raise StrataError(f"sparse attention over blocks of {config.indexer.block} tokens is not supported, only of 4")
    matrices = _matrices(tensors)
    gap = _kernel_gap(config, matrices)
    if kernels == "interpret":
        if gap:
            raise StrataError(f"--kernels interpret: the kernels do not take {gap}")
        return Arithmetic("interpret", False, "Pallas kernel bodies, interpreted")
    if all(each.type == "F32" for each in matrices.values()):
        return Arithmetic("reference", True, "jax.numpy in float32, as the weights are F32")
    if device.platform == "cpu":
        small = 4 * sum(math.prod(each.shape) for each in matrices.values()) <= _WIDEN_UP_TO
        return Arithmetic(
            "reference", small, "jax.numpy on weights " + ("widened to float32" if small else "that stay quantised")
        )
    if kernels == "reference":
        return Arithmetic("reference", False, "jax.numpy, as --kernels asks")
    if gap or not device.kernels:
        cause = gap or f"compute capability {device.compute_capability}"
        return Arithmetic(
            "reference", False, f"falling back to jax.numpy, which is slow: the kernels do not take {cause}"
        )
    return Arithmetic("cuda", False, "Pallas kernels")


def choose_draft_fill(split: bool, has_drafter: bool, setting: str | None) -> tuple[bool, str]:
    """Whether the drafter fills a chunk's K/V in one pass, and why. `setting` is STRATA_SPLIT_MTP_BATCH."""
    if setting not in (None, "", "0", "1"):
        raise StrataError(f"STRATA_SPLIT_MTP_BATCH must be 0 or 1, not {setting!r}")
    if not has_drafter:
        return False, "not run, as there is no drafter"
    if setting == "0" and split:
        return False, "window by window, as STRATA_SPLIT_MTP_BATCH=0 asks"
    return True, "batched, one pass per chunk" + (
        "; STRATA_SPLIT_MTP_BATCH=0 applies to a layer split only" if setting == "0" else ""
    )
