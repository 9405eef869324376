"""Runs the forward pass on ids that are split over a mesh's explicit axes, which `jax.make_mesh` gives by default."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, explicit_axes

from strata_jax.model.points import Points

type Forward = Callable[..., Any]  # of (model, ids, points); every array that it returns begins with the ids' axes


def over_mesh(forward: Forward, model: Any, ids: Any, points: Points) -> Any:
    """`forward(model, ids, points)`, with results that are split as the ids are."""
    sharding = jax.typeof(ids).sharding
    if not sharding.mesh.explicit_axes:
        return forward(model, ids, points)
    splits_sequences = sharding.spec[-1] is not None
    if any(sharding.spec) and not splits_sequences and not points.hooks:
        return _each_device_alone(forward, model, ids, points)
    # A hook may mix sequences, or close over an array of the whole batch's size. So XLA must divide this work.
    sharding = sharding if isinstance(ids, jax.core.Tracer) else ids.sharding
    return _divided_by_xla(forward, model, ids, points, sharding)


@functools.partial(jax.jit, static_argnames=("forward", "points"))
def _each_device_alone(forward: Forward, model: Any, ids: Array, points: Points) -> Any:
    """Each device groups its own tokens by expert. Left to XLA, every device would sort the whole batch's."""
    sharding = jax.typeof(ids).sharding
    return jax.shard_map(
        functools.partial(forward, points=points),
        mesh=sharding.mesh,
        in_specs=(PartitionSpec(), sharding.spec),
        out_specs=sharding.spec,
        check_vma=False,  # a loop's first carry, such as DeltaNet's empty memory, is alike on all devices
    )(model, ids)


def _divided_by_xla(forward: Forward, model: Any, ids: Array, points: Points, sharding: NamedSharding) -> Any:
    """Hooks are the user's code, so they see the axes as the user made them."""
    axes = sharding.mesh.explicit_axes
    hooks = tuple((name, explicit_axes(hook, axes=axes, in_sharding=(sharding.spec,))) for name, hook in points.hooks)
    with_hooks = functools.partial(forward, points=Points(hooks, points.capture))
    return jax.jit(auto_axes(with_hooks, axes=axes, out_sharding=sharding))(model, ids)
