"""The named points at which a forward pass can be read (captured) and changed (hooked).

    layers.N.mixer.input    [rows, width]      what attention or DeltaNet reads, after the norm
    layers.N.mixer.output   [rows, width]      what it gives, before that is scaled and added to the residual
    layers.N.ffn.input      [rows, width]
    layers.N.router         [rows, experts]    the router's logits, in a layer with experts
    layers.N.ffn.output     [rows, width]      the weighted sum of the experts, the shared one included
    layers.N.residual       [rows, width]      after the layer; [rows, streams, width] with hyper-connections

All are float32. Where a point is both hooked and captured, the capture has what the hook returned.

`Points` is static and hashable, so a point that nobody asks for adds no operation. To run a layer with some:

    points = Points.of(config, hooks, capture)          # checks the names
    own = points.of_layer(number)                       # a static argument; NO_POINTS if the layer has none
    output = run_layer(layer, residual, state, cache, step, own)             # decoder.py
    captured |= in_layer(number, output.captured)       # by full name again
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.invariance import invariant
from pallas_kernels.rows import Rows, by_tile
from strata_jax.checkpoint import ModelConfig
from strata_jax.errors import StrataError

type Hook = Callable[[Array], Array]

LAYER_POINTS = ("mixer.input", "mixer.output", "ffn.input", "router", "ffn.output", "residual")


def _check_name(config: ModelConfig, name: object) -> None:
    parsed = re.fullmatch(r"layers\.(0|[1-9][0-9]{0,8})\.(.*)", name) if isinstance(name, str) else None
    if parsed is None or parsed[2] not in LAYER_POINTS:
        raise StrataError(f"there is no point {name!r}; the points are layers.N. and one of {', '.join(LAYER_POINTS)}")
    if int(parsed[1]) >= config.layers:
        raise StrataError(f"there is no point {name!r}: the layers are 0 to {config.layers - 1}")
    if parsed[2] == "router" and config.moe is None:
        raise StrataError(f"there is no point {name!r}: this model has no experts")


def point_shape(config: ModelConfig, name: str) -> tuple[int, ...]:
    """Of one row."""
    if name.endswith("router"):
        assert config.moe is not None
        return (config.moe.experts,)
    return (config.streams, config.width) if name.endswith("residual") and config.hyper else (config.width,)


@dataclass(frozen=True)
class Points:
    """What one forward pass hooks and captures. Two are equal if they have the same names and the same functions."""

    hooks: tuple[tuple[str, Hook], ...] = ()
    capture: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, config: ModelConfig, hooks: Mapping[str, Hook] | None = None, capture: Iterable[str] | None = None
    ) -> "Points":
        """From a user's arguments."""
        if hooks is not None and not isinstance(hooks, Mapping):
            raise StrataError(f"hooks must map the names of points to functions, not be {hooks!r}")
        if capture is not None and (isinstance(capture, str) or not isinstance(capture, Iterable)):
            raise StrataError(f"capture must be a list of the names of points, not {capture!r}")
        hooks, names = dict(hooks or {}), [] if capture is None else list(capture)
        for name in (*hooks, *names):
            _check_name(config, name)
        for name, hook in hooks.items():
            if not callable(hook):
                raise StrataError(f"the hook at {name} must be a function of an array, not {hook!r}")
        return cls(tuple(sorted(hooks.items())), tuple(sorted(set(names))))

    def __bool__(self) -> bool:
        return bool(self.hooks or self.capture)

    def of_layer(self, number: int) -> "Points":
        """That layer's, without `layers.N.` before their names, so that layers with the same ones share a program."""
        prefix = f"layers.{number}."
        return Points(
            tuple((name.removeprefix(prefix), hook) for name, hook in self.hooks if name.startswith(prefix)),
            tuple(name.removeprefix(prefix) for name in self.capture if name.startswith(prefix)),
        )

    def apart_from(self, point: str) -> tuple["Points", "Points"]:
        """All but one point, and that one."""
        hooks = dict(self.hooks)
        own = Points(((point, hooks.pop(point)),) if point in hooks else (), (point,) if point in self.capture else ())
        return Points(tuple(hooks.items()), tuple(name for name in self.capture if name != point)), own


NO_POINTS = Points()


def in_layer[T](number: int, captured: Mapping[str, T]) -> dict[str, T]:
    return {f"layers.{number}.{name}": value for name, value in captured.items()}


@jax.tree_util.register_static
class Tap:
    """One layer's points while that layer is traced. It travels in `Step.tap`, and collects what is captured."""

    def __init__(self, points: Points) -> None:
        self.hooks = dict(points.hooks)
        self.wanted = {*self.hooks, *points.capture}
        self.visited: set[str] = set()
        self.captured: dict[str, Array] = {}
        self._capture = points.capture

    def visit(self, name: str, value: Array, rows: Rows) -> Array:
        """`value` after the point's hook. In a window the hook sees one tile at a time, dead rows included."""
        self.visited.add(name)
        if name in self.hooks:
            hook = _keeping_shape(name, self.hooks[name])
            wide = value.astype(jnp.float32)
            value = hook(wide) if rows.chunk and not invariant.value else by_tile(hook, wide)
        if name in self._capture:
            self.captured[name] = value.astype(jnp.float32)
        return value


def _keeping_shape(name: str, hook: Hook) -> Hook:
    def checked(value: Array) -> Array:
        return checked_result(name, hook(value), value)

    return checked


def checked_result(name: str, result: object, given: Array) -> Array:
    """What a hook returned for `given`, as float32."""
    shape = getattr(result, "shape", None)
    if shape != given.shape:
        found = repr(result) if shape is None else f"shape {list(shape)}"
        raise StrataError(f"the hook at {name} was given shape {list(given.shape)} and returned {found}")
    return jnp.asarray(result, jnp.float32)
