"""`strata-jax devices`: each device's capability record, and the peer matrix."""

import dataclasses
import json
from collections.abc import Sequence

from strata_jax.cli.flags import Given, chosen
from strata_jax.options import LoadOptions
from strata_jax.placement.devices import Capability, peer_access, start_runtime, survey
from strata_jax.sizes import format_size


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _record(device: Capability) -> list[str]:
    sizes = map(format_size, (device.free_bytes, device.total_bytes))
    runs = "Pallas kernels" if device.kernels else "jax.numpy references"
    return [device.name, device.kind, device.compute_capability or "-", *sizes, runs]


def run(given: Given) -> None:
    start_runtime(LoadOptions.of(**chosen(given, LoadOptions)).cpu_devices)
    devices = survey()
    names, peers = [device.name for device in devices], peer_access(devices)
    if given.get("json"):
        records = [{"name": device.name, **dataclasses.asdict(device)} for device in devices]
        print(json.dumps({"devices": records, "peer_access": peers}))
        return
    print(_table([["device", "kind", "compute", "free", "total", "runs"], *map(_record, devices)]), end="\n\n")
    rows = ([name, *("yes" if each else "no" for each in row)] for name, row in zip(names, peers, strict=True))
    print(_table([["peer access", *names], *rows]))
