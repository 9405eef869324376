"""What the host has to give: its free RAM inside a container, and what the driver will pin."""

from types import SimpleNamespace

import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.placement import cuda, ram
from strata_jax.placement.host_memory import HostMemory

VERSION_2 = {
    "own": "0::/pod/app\n",
    "pod/app/memory.max": "max\n",
    "pod/memory.max": "9000\n",
    "pod/memory.current": "8000\n",
    "pod/memory.stat": "anon 5000\nactive_file 1000\ninactive_file 2000\n",
}
VERSION_1 = {  # in a container, whose own group is mounted as the root
    "own": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
    "memory/memory.limit_in_bytes": "7000\n",
    "memory/memory.usage_in_bytes": "3000\n",
    "memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(("files", "wanted"), [(VERSION_2, 4000), (VERSION_1, 4300), ({"own": "0::/\n"}, 50_000)])
def test_free_ram_is_within_every_control_groups_limit(tmp_path, monkeypatch, files, wanted):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(ram, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(ram, "_GROUPS", tmp_path)
    monkeypatch.setattr(ram.psutil, "virtual_memory", lambda: SimpleNamespace(available=50_000))
    assert ram.free_ram() == wanted


def test_a_cap_on_pinning_is_named(monkeypatch):
    def refuse(*_):
        raise StrataError("cuMemHostRegister_v2 failed: out of memory")

    monkeypatch.setattr(cuda, "register", refuse)
    monkeypatch.setattr(cuda, "unregister", lambda *_: None)
    host = HostMemory()
    host._registered.append((0, np.zeros(3 << 20, np.uint8)))
    with pytest.raises(StrataError, match=r"no more than 3\.00 MiB .*out of memory.*WSL2.*--ram-limit"):
        host.expose(np.zeros(4096, np.uint8), SimpleNamespace(platform="gpu", local_hardware_id=0))
    host.close()
