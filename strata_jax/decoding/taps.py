"""A request's hooks, captures and choice of adapter, in the form that the engine's programs take."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from strata_jax.checkpoint import ModelConfig
from strata_jax.decoding.traced import Traced
from strata_jax.model.lora import LoRA
from strata_jax.model.points import Hook, Points, checked_result, point_shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerTaps:
    """By the names within a layer, so that layers with the same taps share a program."""

    hooks: dict[str, Traced]  # each takes one position
    capture: tuple[str, ...] = field(metadata={"static": True})

    @property
    def points(self) -> Points:
        """No hook can mix rows, so neither a rejected draft nor another request can reach an accepted row."""
        return Points(tuple((name, jax.vmap(hook.__call__)) for name, hook in self.hooks.items()), self.capture)

    def only(self, is_wanted: Callable[[str], bool]) -> "LayerTaps | None":
        hooks = {name: hook for name, hook in self.hooks.items() if is_wanted(name)}
        capture = tuple(filter(is_wanted, self.capture))
        return LayerTaps(hooks, capture) if hooks or capture else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StageTaps:
    by_layer: dict[int, LayerTaps]  # by the layer's number in the whole model
    first_layer: int = field(metadata={"static": True})
    adapter: bool = field(default=True, metadata={"static": True})  # False: the stage runs `without_adapters`


def _is_adapter(node: object) -> bool:
    return isinstance(node, LoRA | nnx.LoRA)


def has_adapters(module: object) -> bool:
    return any(map(_is_adapter, jax.tree.leaves(module, is_leaf=_is_adapter)))


def without_adapters[T](module: T) -> T:
    """The same arrays in the modules that the file alone gives, which so have that model's bits."""
    return jax.tree.map(
        lambda node: without_adapters(node.base_module) if _is_adapter(node) else node, module, is_leaf=_is_adapter
    )


def _at_one_position(name: str, hook: Hook, row: Array) -> Array:
    given = row[None, None]  # as `model(ids)` gives it for one sequence of one token
    return checked_result(name, hook(given), given)[0, 0]


def trace_taps(config: ModelConfig, points: Points, layers: range, *, adapter: bool = True) -> StageTaps | None:
    """Those of one stage's layers, if there are any."""

    def trace(name: str, hook: Callable[[Array], Array]) -> Traced:
        row = jax.ShapeDtypeStruct(point_shape(config, name), jnp.float32)
        return Traced.of(functools.partial(_at_one_position, name, hook), f"the hook at {name}", row)

    by_layer = {
        number: LayerTaps({name: trace(f"layers.{number}.{name}", hook) for name, hook in own.hooks}, own.capture)
        for number in layers
        if (own := points.of_layer(number))
    }
    return StageTaps(by_layer, layers.start, adapter) if by_layer or not adapter else None
