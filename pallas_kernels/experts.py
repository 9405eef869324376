"""The grouped product: every routed expert applied to the rows that picked it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import Pool
from pallas_kernels.matmul import check_operands, matmul, to_half, xla_product
from pallas_kernels.products import launch_products, tiling
from pallas_kernels.products.job import Product
from pallas_kernels.routing import Groups
from pallas_kernels.rows import TILE
from pallas_kernels.simt import Implementation
from pallas_kernels.weights import PLAIN, Experts, Matrix
from pallas_kernels.weights.tiles import read_expert

type Beside = tuple[Array, Matrix]  # a shared expert's hidden rows, and its last matrix


def _reference(x: Array, experts: Experts, groups: Groups, used: int) -> Array:
    listed, members = groups.expert.reshape(-1), groups.pairs.reshape(-1, groups.pairs.shape[2])
    order = jnp.argsort(listed < 0, stable=True)

    def one_group(number: Array, out: Array) -> Array:
        expert, pairs = listed[order[number]], members[order[number]]

        def product(inputs: Array, matrix: int) -> Array:
            layout = experts.layouts[matrix]
            data = read_expert(experts.data, expert, layout.words, experts.start(matrix))
            if layout.type == PLAIN:  # a pool holds floats as words
                data = lax.bitcast_convert_type(data, jnp.float32)
            return xla_product(inputs, data.reshape(layout.shape), layout)

        inputs = x[jnp.maximum(pairs, 0) // used]
        if experts.layouts[0].in_lanes:  # that product skips rows of zeros
            inputs = jnp.where(pairs[:, None] < 0, 0, inputs)
        results = product(jax.nn.silu(product(inputs, 0)) * product(inputs, 1), 2)
        return out.at[jnp.where(pairs < 0, len(out), pairs)].set(results, mode="drop")

    return lax.fori_loop(0, (listed >= 0).sum(), one_group, jnp.zeros((len(x) * used, x.shape[1]), jnp.float32))


def _shared_product(x: Array, matrix: Matrix) -> Product:
    shape = tiling.Shape.of([matrix.layout])
    return Product(to_half(x), (matrix.data,), shape.layouts, tiling.beside_experts(shape))


def grouped_product(x: Array, experts: Experts, matrices: tuple[int, ...], groups: Groups, used: int) -> Product:
    layouts = tuple(experts.layouts[matrix] for matrix in matrices)
    shape, (_, group_count, group_rows) = tiling.Shape.of(layouts), groups.pairs.shape
    if group_rows == TILE:
        chosen = tiling.for_window_experts(shape, used, tiles=math.ceil(group_count / (TILE * used)))
        groups_at_once = tiling.groups_at_once(group_count, used)
    else:
        chosen, groups_at_once = tiling.for_chunk_experts(shape, group_rows), group_count
    return Product(
        x,
        () if experts.data is None else (experts.data,),
        layouts,
        chosen,
        starts=tuple(map(experts.start, matrices)),
        expert=groups.expert,
        pairs=groups.pairs,
        fan_out=used if len(layouts) == 2 else 1,
        groups_at_once=groups_at_once,
    )


@functools.partial(jax.jit, static_argnames=("used", "implementation"))
def apply_experts(
    x: Array,
    experts: Experts,
    groups: Groups,
    used: int,
    beside: Beside | None = None,
    *,
    implementation: Implementation,
) -> tuple[Array, Array | None]:
    """`down(silu(gate x) * up x)` for each pair of `groups`: x[rows, width] to float32[rows, used, width].

    A dead row's results are undefined. The dense product `beside`, a shared expert's last, rides in the second launch.
    """
    check_operands(x, experts.layouts[0], implementation)
    rides = beside is not None and implementation != "reference" and groups.pairs.shape[2] == TILE
    extra = matmul(*beside, implementation=implementation)[0] if beside and not rides else None
    if implementation == "reference":
        routed = _reference(x, experts, groups, used)
    else:
        widening = grouped_product(to_half(x), experts, (0, 1), groups, used)
        (hidden,) = launch_products([widening], "experts_up", implementation).outputs
        jobs = [_shared_product(*beside)] if beside and rides else []
        jobs.append(grouped_product(hidden[0], experts, (2,), groups, used))
        *dense, routed = launch_products(jobs, "experts_down", implementation).outputs
        extra = dense[0][0] if dense else extra
    return routed.reshape(len(x), used, -1), extra


@functools.partial(jax.jit, static_argnames=("used", "implementation"))
def apply_cached_experts(
    x: Array,
    experts: Experts,
    groups: Groups,
    used: int,
    beside: Beside | None,
    pool: Pool,
    layer: Array,
    *,
    implementation: Implementation,
) -> tuple[Array, Array | None, Pool]:
    """`apply_experts` for a window, with `experts` in host RAM. The link works while the card multiplies:

    1. While the misses' gate and up matrices arrive, the hits are multiplied by theirs. Any from disk come last.
    2. While the misses' down matrices arrive, all else is done but for their products.
    3. Those follow.
    """
    host = experts.data
    if implementation == "reference":
        pool, rows = expert_cache.fetch(pool, host, layer, groups.expert, implementation=implementation)
        cached, groups = dataclasses.replace(experts, data=pool.memory), groups._replace(expert=rows)
        routed, extra = apply_experts(x, cached, groups, used, beside, implementation=implementation)
        return routed, extra, pool

    check_operands(x, experts.layouts[0], implementation)
    pool, assigned, due = expert_cache.begin_fetch(pool, host, layer, groups.expert, implementation=implementation)
    hits, misses = groups._replace(expert=assigned.hit_rows), groups._replace(expert=assigned.missed_rows)
    x, arriving = to_half(x), dataclasses.replace(experts, data=None)

    jobs = [grouped_product(x, arriving, (0, 1), hits, used)]
    up_words, down_words = range(experts.start(2)), range(experts.start(2), due.words.stop)
    arrival = dataclasses.replace(due, words=up_words, later_words=down_words)
    (hits_hidden,), memory = launch_products(jobs, "experts_up", implementation, arrival=arrival)

    jobs = [
        grouped_product(x, arriving, (0, 1), misses, used),
        grouped_product(hits_hidden[0], arriving, (2,), hits, used),
        *([_shared_product(*beside)] if beside else []),
    ]
    arrival = arrival.following(memory)
    (misses_hidden, routed, *dense), memory = launch_products(jobs, "experts_between", implementation, arrival=arrival)

    jobs = [grouped_product(misses_hidden[0], dataclasses.replace(experts, data=memory), (2,), misses, used)]
    (routed,) = launch_products(jobs, "experts_down", implementation, begun=routed).outputs
    return routed.reshape(len(x), used, -1), dense[0][0] if dense else None, dataclasses.replace(pool, memory=memory)
