"""The grouped product: every routed expert applied to the rows that picked it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.matmul import check_operands, choose_tuning, dense_product, matmul, reference_product, to_half
from pallas_kernels.products import Product, Tuning, launch_products
from pallas_kernels.routing import Groups
from pallas_kernels.rows import TILE
from pallas_kernels.simt import Implementation
from pallas_kernels.weights import Experts, Matrix
from pallas_kernels.weights.tiles import read_expert

_WINDOW_ROWS_AT_ONCE = 2  # a window's launch has blocks for this many rows' experts; they loop over any more


def _reference(x: Array, experts: Experts, groups: Groups, used: int) -> Array:
    listed, members = groups.expert.reshape(-1), groups.pairs.reshape(-1, groups.pairs.shape[2])
    order = jnp.argsort(listed < 0, stable=True)

    def one_group(number: Array, out: Array) -> Array:
        expert, pairs = listed[order[number]], members[order[number]]

        def product(inputs: Array, matrix: int) -> Array:
            layout = experts.layouts[matrix]
            data = read_expert(experts.data, expert, layout.words, experts.start(matrix))
            return reference_product(inputs, data.reshape(layout.shape), layout)

        inputs = x[jnp.maximum(pairs, 0) // used]
        results = product(jax.nn.silu(product(inputs, 0)) * product(inputs, 1), 2)
        return out.at[jnp.where(pairs < 0, len(out), pairs)].set(results, mode="drop")

    return lax.fori_loop(0, (listed >= 0).sum(), one_group, jnp.zeros((len(x) * used, x.shape[1]), jnp.float32))


def grouped_product(x: Array, experts: Experts, matrices: tuple[int, ...], groups: Groups, used: int) -> Product:
    layouts = tuple(experts.layouts[matrix] for matrix in matrices)
    window = groups.pairs.shape[2] == TILE
    tuning = choose_tuning(layouts, used * layouts[0].grid[0]) if window else Tuning(1, 4 // len(layouts), 1)
    return Product(
        x,
        (experts.data,),
        layouts,
        tuning,
        starts=tuple(map(experts.start, matrices)),
        expert=groups.expert,
        pairs=groups.pairs,
        fan_out=used if len(layouts) == 2 else 1,
        groups_at_once=_WINDOW_ROWS_AT_ONCE * used if window else groups.expert.shape[1],
    )


@functools.partial(jax.jit, static_argnames=("used", "implementation"))
def apply_experts(
    x: Array,
    experts: Experts,
    groups: Groups,
    used: int,
    beside: tuple[Array, Matrix] | None = None,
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
        (hidden,) = launch_products([widening], "experts_up", implementation)
        jobs = [dense_product(*beside)] if beside and rides else []
        jobs.append(grouped_product(hidden[0], experts, (2,), groups, used))
        *dense, routed = launch_products(jobs, "experts_down", implementation)
        extra = dense[0][0] if dense else extra
    return routed.reshape(len(x), used, -1), extra
