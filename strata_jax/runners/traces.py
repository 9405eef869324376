"""Reads the device's events out of an XLA profiler trace."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from strata_jax.errors import StrataError


class Event(NamedTuple):
    name: str
    start_us: float
    duration_us: float
    program: str  # the jitted function that launched it


def device_events(folder: str | os.PathLike[str]) -> list[Event]:
    """The GPU's kernels and copies in the newest trace under `folder`, in order of start."""
    files = sorted(Path(folder).glob("**/*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    if not files:
        raise StrataError(f"{folder} holds no profiler trace (*.xplane.pb)")
    events = []
    for plane in jax.profiler.ProfileData.from_file(str(files[-1])).planes:
        for line in plane.lines:
            if "GPU" in plane.name and "Stream" in line.name:
                for event in line.events:
                    program = str(dict(event.stats).get("hlo_module", ""))
                    events.append(Event(event.name, event.start_ns / 1e3, event.duration_ns / 1e3, program))
    return sorted(events, key=lambda event: event.start_us)


def trace_of(work: Callable[[], Any]) -> list[Event]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(work())
        return device_events(folder)
