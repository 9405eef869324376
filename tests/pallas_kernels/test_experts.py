import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.expert_cache import Directory, ExpertCache, fetch, stage
from pallas_kernels.experts import apply_experts
from pallas_kernels.routing import route
from pallas_kernels.weights import Experts
from tests.pallas_kernels.support import BOTH, normal, random_matrix, relative_error, rows_of, silu

WINDOW, CHUNK = (16, [(0, 3, 9, 9), (6, 8, 0, 0)], False), (72, [(0, 70, 0, 0)], True)


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("size", "spans", "chunk"), [WINDOW, CHUNK])
@pytest.mark.parametrize(("experts", "used"), [(512, 10), (20, 4)])
def test_routing_picks_the_best_and_groups_every_pick_once(experts, used, size, spans, chunk, implementation):
    logits = np.round(normal(np.random.default_rng(0), size, experts), 1) + 0  # many ties
    rows = rows_of(size, *spans, chunk=chunk)
    routing, live = jax.device_get(route(logits, rows, used, implementation=implementation)), np.asarray(rows.live)
    best = np.argsort(-logits, axis=1, kind="stable")[:, :used]
    shares = np.exp(np.take_along_axis(logits, best, 1))
    np.testing.assert_array_equal(routing.experts, np.where(live[:, None], best, -1))
    chex.assert_trees_all_close(routing.weights, live[:, None] * shares / shares.sum(1, keepdims=True), atol=1e-6)
    listed = routing.groups.expert >= 0
    assert (np.diff(listed.astype(int), axis=1) <= 0).all()
    pairs, owners = routing.groups.pairs[listed], routing.groups.expert[listed]
    grouped = sorted(
        (pair, owner) for members, owner in zip(pairs, owners, strict=True) for pair in members if pair >= 0
    )
    assert grouped == [(pair, expert) for pair, expert in enumerate(routing.experts.ravel()) if expert >= 0]


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("size", "spans", "chunk"), [WINDOW, CHUNK])
@pytest.mark.parametrize("types", [("Q2_0", "Q2_0", "Q2_0"), ("Q4_K", "Q5_0", "IQ4_NL"), ("IQ1_M", "IQ3_S", "Q2_0")])
def test_each_row_gets_its_experts(types, size, spans, chunk, implementation):
    rng, count, used, width, inner = np.random.default_rng(1), 7, 2, 256, 192
    shapes = [(inner, width), (inner, width), (width, inner)]
    made = [[random_matrix(rng, kind, *shape) for kind, shape in zip(types, shapes, strict=True)] for _ in range(count)]
    data = np.stack([np.concatenate([np.ravel(matrix.data) for matrix, _ in expert]) for expert in made])
    experts = Experts(data, tuple(matrix.layout for matrix, _ in made[0]))
    rows, x = rows_of(size, *spans, chunk=chunk), normal(rng, size, width).astype(np.float16)
    routing = route(normal(rng, size, count), rows, used, implementation=implementation)
    (shared, shared_values), hidden = random_matrix(rng, "Q8_0", width, 64), normal(rng, size, 64).astype(np.float16)
    routed, beside = apply_experts(x, experts, routing.groups, used, (hidden, shared), implementation=implementation)

    def expected(row, expert):
        gate, up, down = (values for _, values in made[expert])
        return down @ (silu(gate @ x[row]) * (up @ x[row]))

    live, picks = np.flatnonzero(rows.live), np.asarray(routing.experts)
    assert (
        relative_error(np.asarray(routed)[live], [[expected(row, each) for each in picks[row]] for row in live]) < 2e-3
    )
    assert relative_error(beside, hidden @ shared_values.T) < 1e-3


def empty_cache(slots, layers, experts, words):
    def full(shape, value):
        return jnp.full(shape, value, jnp.int32)

    tables = full((layers, experts), -1), full(slots, -1), full(slots, -1), full((layers, experts), 0)
    return ExpertCache(jnp.zeros((slots, words), jnp.uint32), Directory(*tables, full(1, 0), full((layers, 2), 0)))


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize("slots", [6, 13, 1100])
def test_the_cache_serves_the_right_bytes_and_evicts_the_least_recent(slots, implementation):
    rng = np.random.default_rng(slots)
    hosts = [rng.integers(2**32, size=(12, words), dtype=np.uint32) for words in (4104, 64)]
    cache, last_used, traffic = empty_cache(slots, 2, 12, 4104), {}, np.zeros((2, 2), int)
    for clock in range(24):
        layer, wanted = clock % 2, rng.integers(-1, 12, (2, 3), np.int32)
        cache, places = fetch(cache, hosts[layer], np.int32(layer), wanted, implementation=implementation)
        pool, places = np.asarray(cache.pool), np.asarray(places)
        np.testing.assert_array_equal(
            pool[places[wanted >= 0], : hosts[layer].shape[1]], hosts[layer][wanted[wanted >= 0]]
        )
        np.testing.assert_array_equal(places < 0, wanted < 0)
        keys = {layer * 12 + expert for expert in wanted.ravel() if expert >= 0}
        traffic[layer] += len(keys & set(last_used)), len(keys - set(last_used))
        last_used |= dict.fromkeys(keys, clock)
        kept = set(np.asarray(cache.directory.owner).tolist()) - {-1}
        assert len(kept) == min(slots, len(last_used))
        assert max((last_used[key] for key in set(last_used) - kept), default=-1) <= min(last_used[key] for key in kept)
        last_used = {key: last_used[key] for key in kept}
    np.testing.assert_array_equal(cache.directory.traffic, traffic)
    np.testing.assert_array_equal(cache.directory.uses.sum(1), traffic.sum(1))
    staged = stage(cache, hosts[1], np.int32(1), np.arange(-1, 9, dtype=np.int32), implementation=implementation)
    np.testing.assert_array_equal(staged[:9], hosts[1][:9])
