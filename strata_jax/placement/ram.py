"""How much host memory this process can still take, and giving back what it no longer uses."""

import ctypes
from pathlib import Path
from typing import NamedTuple

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    """Where a version of Linux's control groups keeps its figures."""

    controller: str
    limit: str
    usage: str
    page_cache: tuple[str, str]  # in memory.stat. It counts as usage, but gives way.


_VERSIONS = (
    _Version("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _Version("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _room_in(group: Path, version: _Version) -> int | None:
    """None for a group without a limit."""
    if not (group / version.limit).exists() or (limit := (group / version.limit).read_text().strip()) == "max":
        return None
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    page_cache = sum(int(statistics.get(name, 0)) for name in version.page_cache)
    return max(0, int(limit) - int((group / version.usage).read_text()) + page_cache)


def free_ram() -> int:
    """What the system has available, or less where a container's limit, or that of a group above it, comes first."""
    rooms: list[int | None] = [psutil.virtual_memory().available]
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for version in _VERSIONS:
            if version.controller in controllers.split(","):
                rooms += [_room_in(_GROUPS / version.controller / each, version) for each in (own, *own.parents)]
    return min(room for room in rooms if room is not None)


def return_free_memory() -> None:
    """That between the allocations. It is tens of megabytes after a long prompt, and hundreds after compiling."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
