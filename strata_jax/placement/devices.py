"""What each device can do. Nothing is concluded from an ordinal."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import psutil

from strata_jax.errors import StrataError
from strata_jax.placement import cuda
from strata_jax.placement.allocator import cap_pool
from strata_jax.placement.ram import free_ram
from strata_jax.placement.workspace import GPU_RUNTIME

_OLDEST_WITH_KERNELS = 8.0  # Ampere
_OLDEST_FOR_CUDA_13 = 7.5  # Turing


@dataclass(frozen=True)
class Capability:
    platform: str  # gpu or cpu
    index: int  # among that platform's devices
    kind: str
    compute_capability: str | None
    free_bytes: int  # that this process can still use
    total_bytes: int
    kernels: bool  # whether the Pallas kernels run; otherwise the jax.numpy references do

    @property
    def name(self) -> str:
        return f"{self.platform}:{self.index}"

    @property
    def device(self) -> Any:
        return jax.devices(self.platform)[self.index]


def start_runtime(cpu_devices: int | None, vram_limit: Sequence[int] | None = None) -> None:
    """Settings that only count before JAX first touches a device."""
    cap_pool(vram_limit)
    if cpu_devices is None:
        return
    try:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    except RuntimeError as error:
        if (present := len(jax.devices("cpu"))) < cpu_devices:
            raise StrataError(
                f"--cpu-devices {cpu_devices} comes too late: JAX has already started with {present}. "
                "Call jax.config.update('jax_num_cpu_devices', N) before any other use of JAX"
            ) from error


def count_cards() -> int:
    """Before JAX has started."""
    with contextlib.suppress(StrataError):  # there is no driver
        return 0 if jax.config.jax_platforms == "cpu" else cuda.device_count()
    return 0


def dispatch_in_threads() -> None:
    """Have XLA send each GPU's programs from a thread of its own. It too counts only before JAX first touches a device.

    That halves what a staged step costs the calling thread. It is not for one device, as an allocation that fails is
    then reported too late to blame one request.
    """
    os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")


def _describe(device: Any, index: int) -> Capability:
    if device.platform == "cpu":
        return Capability("cpu", index, "CPU", None, free_ram(), psutil.virtual_memory().total, kernels=False)
    level = str(getattr(device, "compute_capability", ""))
    if not re.fullmatch(r"\d+\.\d+", level):
        raise StrataError(f"{device.device_kind} is not an NVIDIA GPU; set JAX_PLATFORMS=cpu to run on the CPU")
    (free, total), stats = cuda.memory(device.local_hardware_id), device.memory_stats() or {}
    in_use = stats.get("bytes_in_use", 0)
    allowed = stats.get("bytes_limit", total) + GPU_RUNTIME  # which a plan counts, and which lies outside the pool
    free = min(free + stats.get("pool_bytes", in_use), allowed) - in_use  # JAX reuses its pool
    return Capability("gpu", index, device.device_kind, level, free, total, float(level) >= _OLDEST_WITH_KERNELS)


def check_compiler(card: Capability) -> None:
    """Otherwise the first program would fail with the assembler's own error."""
    if card.platform != "gpu" or float(card.compute_capability or 0) >= _OLDEST_FOR_CUDA_13:
        return
    if re.search(r"cuda 13\d{3}", card.device.client.platform_version):
        raise StrataError(
            f"CUDA 13 cannot compile for {card.name} ({card.kind}); install the cuda12 extra in place of cuda13"
        )


def survey() -> list[Capability]:
    """Every device, GPUs first."""
    platforms = dict.fromkeys([jax.default_backend(), "cpu"])
    return [_describe(device, i) for platform in platforms for i, device in enumerate(jax.devices(platform))]


def assumed(gpu_bytes: Sequence[int], ram_bytes: int | None) -> list[Capability]:
    """Cards of one kind with that much free, in a machine with that much free RAM, or else this machine's."""
    cards = [
        Capability("gpu", index, "assumed", "8.6", size, size, kernels=True) for index, size in enumerate(gpu_bytes)
    ]
    ram = free_ram() if ram_bytes is None else ram_bytes
    return [*cards, Capability("cpu", 0, "CPU", None, ram, ram, kernels=False)]


def peer_access(devices: Sequence[Capability]) -> list[list[bool]]:
    """Whether one device can read another's memory directly. It is reported, and never needed."""

    def reaches(one: Capability, other: Capability) -> bool:
        if one == other or "cpu" in (one.platform, other.platform):
            return one.platform == other.platform
        return cuda.can_access_peer(one.device.local_hardware_id, other.device.local_hardware_id)

    return [[reaches(one, other) for other in devices] for one in devices]


def find(devices: Sequence[Capability], name: int | str, flag: str) -> Capability:
    """`1` counts within the first platform; `gpu:1` and `cpu:0` name theirs."""
    text = str(name).strip().lower().replace("cuda:", "gpu:")
    for each in devices:
        if each.name in (text, f"{devices[0].platform}:{text}"):
            return each
    hint = "; --cpu-devices N makes N CPU devices" if devices[0].platform == "cpu" or text.startswith("cpu") else ""
    raise StrataError(f"{flag} {name}: no such device. There are {', '.join(each.name for each in devices)}{hint}")
