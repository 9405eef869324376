"""Which device does what, and in which process."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions
from strata_jax.placement.devices import Capability, find


@dataclass(frozen=True)
class Roles:
    stages: tuple[Capability, ...]
    drafter: Capability | None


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
