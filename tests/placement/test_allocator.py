"""What XLA's allocator is told, for cards that exist only as the driver's answers."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import jax
import pytest

from strata_jax.placement import allocator, cuda, devices
from tests.placement.rigs import GIB

RESERVE = 832 << 20


@pytest.fixture
def cards(monkeypatch):
    """A list to fill with each card's free and total bytes."""
    listed = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(allocator, "jax", SimpleNamespace(config=SimpleNamespace(jax_platforms=None)))
    monkeypatch.setattr(cuda, "device_count", listed.__len__)
    monkeypatch.setattr(cuda, "memory", listed.__getitem__)
    return listed


@pytest.mark.parametrize(("limits", "budget"), [(None, 11 * GIB), ((8 * GIB,), 8 * GIB), ((24 * GIB,), 11 * GIB)])
def test_the_pool_leaves_the_reserve_and_the_plan_gets_all_of_it(cards, limits, budget):
    cards.append((11 * GIB, 12 * GIB))
    allocator.cap_pool(limits)
    pool = round(float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]) * 12 * GIB)
    assert pool == budget - RESERVE

    stats = {"bytes_limit": pool, "bytes_in_use": 0, "pool_bytes": 0}
    card = SimpleNamespace(
        platform="gpu", compute_capability="8.6", device_kind="a card", local_hardware_id=0, memory_stats=lambda: stats
    )
    assert devices._describe(card, 0).free_bytes == budget


@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_a_users_own_share_stays_and_a_worker_gets_that_of_its_card(cards, name):
    cards.append((11 * GIB, 12 * GIB))
    os.environ[name] = "0.5"
    allocator.cap_pool(None)
    assert {key: value for key, value in os.environ.items() if "FRACTION" in key} == {name: "0.5"}
    shares = [value for key, value in allocator.worker_environment(6 * GIB + RESERVE, 8 * GIB).items() if "FRAC" in key]
    assert shares == ["0.75"]


@pytest.mark.parametrize(
    ("pool", "in_use", "limit", "asked"), [(2, 1, 1000, 799), (2, 1, 500, 497), (900, 50, 1000, None)], ids=str
)
def test_the_pool_grows_in_one_step_unless_it_has_the_room(monkeypatch, pool, in_use, limit, asked):
    sizes, stats = [], {"pool_bytes": pool << 20, "bytes_in_use": in_use << 20, "bytes_limit": limit << 20}

    def zeros_on(_, like):
        sizes.append(like.size * like.dtype.itemsize >> 20)
        return SimpleNamespace(block_until_ready=lambda: SimpleNamespace(delete=lambda: None))

    monkeypatch.setattr(allocator, "zeros_on", zeros_on)
    allocator.claim(SimpleNamespace(memory_stats=lambda: stats), 800 << 20)
    assert sizes == ([] if asked is None else [asked])


@pytest.mark.parametrize(
    ("cap", "limit", "warning"),
    [
        (12, 12, None),
        (23, None, None),
        (23, 12, "bounds the plan, but JAX may take 23.00 GiB"),
        (12, None, "could give 23.00 GiB, but JAX started with a cap of 12.00 GiB"),
        (12, 16, "could give 16.00 GiB"),
    ],
)
def test_a_cap_from_before_this_load_is_named(cards, caplog, cap, limit, warning):
    cards.append((23 * GIB, 24 * GIB))
    stats = {"bytes_limit": cap * GIB - RESERVE, "bytes_in_use": 0, "pool_bytes": 0}
    card = SimpleNamespace(local_hardware_id=0, memory_stats=lambda: stats)
    allocator.warn_of_another_cap(card, limit and (limit * GIB,), has_cache=True)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="only a GPU's allocator keeps a pool")
def test_an_array_that_nearly_fills_the_pool_leaves_the_room_that_was_kept_free():
    script = """
        import jax, numpy as np
        from strata_jax.model.transfer import zeros_on
        from strata_jax.placement.allocator import claim, keeping_free

        def mebibytes(count):
            return zeros_on(device, jax.ShapeDtypeStruct((count, 1 << 18), np.uint32)).block_until_ready()

        device = jax.devices()[0]
        limit = device.memory_stats()["bytes_limit"] >> 20
        claim(device, limit << 20)
        with keeping_free(device, 60 << 20):
            large = mebibytes(limit - 100)
        mebibytes(50)
    """
    environment = os.environ | {allocator.SHARE_VARIABLE: "0.02"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)
