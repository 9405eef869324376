"""Machines that exist only as capability records."""

from strata_jax.placement.devices import Capability

GIB = 1 << 30


def gpu(index, free=80, level="8.6"):
    return Capability("gpu", index, "a card", level, int(free * GIB), int(free * GIB) + GIB, float(level) >= 8)


def cpu(index=0, free=60):
    return Capability("cpu", index, "CPU", None, int(free * GIB), int((free + 4) * GIB), False)
