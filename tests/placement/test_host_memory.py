"""What the host has to give: its free RAM inside a container, and what the driver will pin."""

import contextlib
import pickle
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.placement import cuda, host_memory, ram
from strata_jax.placement.devices import check_compiler
from strata_jax.placement.host_memory import HostMemory, PinningRefused, anonymous_memory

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


def test_a_refusal_to_pin_says_how_much_could_be(monkeypatch):
    pinned, allowed = {}, 500 << 20

    def register(_, address, size):
        if sum(pinned.values()) + size > allowed:
            raise StrataError("cuMemHostRegister_v2 failed: out of memory")
        pinned[address] = size
        return address

    monkeypatch.setattr(cuda, "register", register)
    monkeypatch.setattr(cuda, "unregister", lambda _, address: pinned.pop(address))
    monkeypatch.setattr(host_memory, "array_at", lambda *_: jax.device_put(np.zeros(1)))
    monkeypatch.setattr(host_memory, "_OPEN", set())
    host, card = HostMemory(), SimpleNamespace(platform="gpu", local_hardware_id=0)
    array = host.expose(anonymous_memory(100 << 20), card)
    with pytest.raises(PinningRefused, match="out of memory") as refusal:
        host.expose(anonymous_memory(1 << 30), card)
    assert 0.9 * allowed <= pickle.loads(pickle.dumps(refusal.value)).possible_bytes <= allowed
    host.close()
    assert not pinned and array.is_deleted()


@pytest.mark.parametrize(
    ("level", "version", "refused"), [("6.1", 13000, True), ("6.1", 12090, False), ("7.5", 13010, False)]
)
def test_a_card_too_old_for_cuda_13_is_told_of_cuda_12(level, version, refused):
    client = SimpleNamespace(platform_version=f"PJRT C API\ncuda {version}")
    card = SimpleNamespace(
        platform="gpu", name="gpu:1", kind="GTX", compute_capability=level, device=SimpleNamespace(client=client)
    )
    with pytest.raises(StrataError, match=r"gpu:1 .*the cuda12 extra") if refused else contextlib.nullcontext():
        check_compiler(card)
