import chex
import jax
import numpy as np
import pytest

from pallas_kernels.expert_cache import PoolLayout, SizeClass
from pallas_kernels.experts import apply_cached_experts, apply_experts
from pallas_kernels.routing import route
from pallas_kernels.simt import Stacked
from pallas_kernels.weights import Experts
from strata_jax.placement.expert_policies import POLICIES
from tests.pallas_kernels.support import BOTH, KERNEL, empty_pool, normal, random_matrix, relative_error, rows_of, silu

WINDOW, CHUNK = (16, [(0, 3, 9, 9), (6, 8, 0, 0)], False), (72, [(0, 70, 0, 0)], True)


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("size", "spans", "chunk"), [WINDOW, CHUNK])
@pytest.mark.parametrize(("experts", "used"), [(512, 10), (20, 4)])
def test_routing_picks_the_best_and_groups_every_pick_once(experts, used, size, spans, chunk, implementation):
    logits = np.round(normal(np.random.default_rng(0), size, experts), 1) + 0  # many ties
    rows = rows_of(size, *spans, chunk=chunk)
    routing = jax.device_get(route(logits, rows, used, implementation=implementation))
    live = np.asarray(rows.length) > 0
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

    live, picks = np.flatnonzero(np.asarray(rows.length)), np.asarray(routing.experts)
    assert (
        relative_error(np.asarray(routed)[live], [[expected(row, each) for each in picks[row]] for row in live]) < 2e-3
    )
    assert relative_error(beside, hidden @ shared_values.T) < 1e-3


@pytest.mark.parametrize("implementation", BOTH)
def test_experts_of_several_rows_in_three_arrays_give_the_same_bits(implementation):
    rng, count, used, rows_each = np.random.default_rng(2), 5, 2, 3
    made = [[random_matrix(rng, "Q4_0", *shape)[0] for shape in [(64, 128)] * 2 + [(128, 64)]] for _ in range(count)]
    data = np.stack([np.concatenate([np.ravel(matrix.data) for matrix in expert]) for expert in made])
    layouts, x = tuple(matrix.layout for matrix in made[0]), normal(rng, 8, 128).astype(np.float16)
    routing = route(normal(rng, 8, count), rows_of(8, (0, 8, 0, 0)), used, implementation=implementation)
    groups = jax.device_get(routing.groups)
    wanted, _ = apply_experts(x, Experts(data, layouts), groups, used, implementation=implementation)

    pool = Stacked(tuple(np.split(data.reshape(count * rows_each, -1), [2 * rows_each, 3 * rows_each])))
    by_row = groups._replace(expert=np.where(groups.expert < 0, -1, rows_each * groups.expert))
    assert {1, 2, 3} <= set(np.ravel(groups.expert).tolist())  # on both sides of each array's end
    np.testing.assert_array_equal(
        apply_experts(x, Experts(pool, layouts), by_row, used, implementation=implementation)[0], wanted
    )


@pytest.mark.parametrize("implementation", BOTH)
def test_experts_that_arrive_during_the_products_give_the_resident_bits(implementation):
    rng, count, used, slots = np.random.default_rng(3), 12, 2, 9
    made = [[random_matrix(rng, "Q8_0", *shape)[0] for shape in [(128, 256)] * 2 + [(256, 128)]] for _ in range(count)]
    data = np.stack([np.concatenate([np.ravel(matrix.data) for matrix in expert]) for expert in made])
    experts = Experts(data, tuple(matrix.layout for matrix in made[0]))
    beside = normal(rng, 16, 64).astype(np.float16), random_matrix(rng, "Q4_0", 256, 64)[0]
    layout = PoolLayout((SizeClass(data.shape[1], kept=4, lent=(slots - 6, 2)),))
    pool, rows = empty_pool(layout, 1, count, POLICIES["lru"]), rows_of(16, (0, 2, 0, 0), (8, 2, 0, 0))
    live, traffic = np.flatnonzero(np.asarray(rows.length)), []
    for seed in (0, 1, 1):
        x, logits = (normal(np.random.default_rng(seed), 16, size) for size in (256, count))
        operands = x, experts, route(logits, rows, used, implementation=implementation).groups, used, beside
        wanted, wanted_dense = apply_experts(*operands, implementation=implementation)
        routed, dense, pool = apply_cached_experts(*operands, pool, np.int32(0), implementation=implementation)
        chex.assert_trees_all_equal((np.asarray(routed)[live], dense), (np.asarray(wanted)[live], wanted_dense))
        traffic.append(np.array(pool.cache.directory.traffic)[0])
    assert (np.diff(traffic, axis=0, prepend=0) > 0).tolist() == [[False, True], [True, True], [True, False]]


def test_an_expert_that_many_rows_pick_gets_several_groups():
    logits = np.tile(np.float32([0, 3, 1, 2]), (24, 1))
    groups = jax.device_get(
        route(logits, rows_of(24, (0, 8, 0, 0), (8, 8, 0, 0), (16, 3, 0, 0)), 2, implementation=KERNEL).groups
    )
    assert sorted(groups.expert[groups.expert >= 0]) == [1, 1, 1, 3, 3, 3]
    for pick, expert in enumerate([1, 3]):
        members = groups.pairs[groups.expert == expert]
        assert sorted(members[members >= 0]) == list(range(pick, 2 * 19, 2))
