"""The named points at which a forward pass can be read (captured) and changed (hooked).

    layers.N.mixer.input      [rows, width]         what attention or DeltaNet reads, after the norm
    layers.N.mixer.output     [rows, width]         what it gives, before that is scaled and added to the residual
    layers.N.ffn.input        [rows, width]
    layers.N.router           [rows, experts]       the router's logits, in a layer with experts
    layers.N.experts.chosen   [rows, used]          the experts' numbers, best first; int32, and cannot be hooked
    layers.N.experts.weights  [rows, used]          in that order
    layers.N.experts.output   [rows, used, width]   of each of them, before its weight
    layers.N.ffn.output       [rows, width]         the weighted sum of the experts, the shared one included
    layers.N.residual         [rows, width]         after the layer; [rows, streams, width] with hyper-connections

The others are float32. Where a point is both hooked and captured, the capture has what the hook returned.
A user's name may have shell wildcards, as in `layers.*.residual`.

The picture encoder's points are `encoder.` and one of `embedding`, `blocks.N.` with one of `BLOCK_POINTS`, or `output`.

`Points` is static and hashable, so a point that nobody asks for adds no operation. To run a layer with some:

    points = Points.of(config, hooks, capture)          # checks the names, and expands wildcards
    own = points.of_layer(number)                       # a static argument; NO_POINTS if the layer has none
    output = run_layer(layer, residual, state, cache, step, own)             # decoder.py
    captured |= in_layer(number, output.captured)       # by full name again
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.invariance import invariant
from pallas_kernels.rows import Rows, by_tile
from strata_jax.checkpoint import EncoderConfig, ModelConfig
from strata_jax.errors import StrataError

type Hook = Callable[[Array], Array]

CHOSEN = "experts.chosen"
_EXPERT_POINTS = ("router", CHOSEN, "experts.weights", "experts.output")
LAYER_POINTS = ("mixer.input", "mixer.output", "ffn.input", *_EXPERT_POINTS, "ffn.output", "residual")
ENCODER = "encoder."
BLOCK_POINTS = ("attn.input", "attn.output", "mlp.input", "mlp.output", "residual")


def _names(layers: int, points: Iterable[str]) -> list[str]:
    return [f"layers.{number}.{point}" for point in points for number in range(layers)]


def _matching_in_encoder(encoder: EncoderConfig | None, pattern: str) -> list[str]:
    if encoder is None:
        raise StrataError(f"there is no point {pattern!r}: only model(ids, pictures=...) has the encoder's points")
    names = ["embedding", *(f"blocks.{i}.{point}" for i in range(encoder.blocks) for point in BLOCK_POINTS), "output"]
    if found := fnmatch.filter([ENCODER + name for name in names], pattern):
        return found
    raise StrataError(
        f"there is no point {pattern!r}: the encoder's are embedding, output, and blocks.N. and one of "
        f"{', '.join(BLOCK_POINTS)}, with N from 0 to {encoder.blocks - 1}"
    )


def _matching(config: ModelConfig, encoder: EncoderConfig | None, pattern: object) -> list[str]:
    """The model's points that a user's name stands for: at least one."""
    if isinstance(pattern, str) and pattern.startswith(ENCODER):
        return _matching_in_encoder(encoder, pattern)
    problem = f"the points are layers.N. and one of {', '.join(LAYER_POINTS)}"
    if isinstance(pattern, str):
        own = [point for point in LAYER_POINTS if config.moe or point not in _EXPERT_POINTS]
        if found := fnmatch.filter(_names(config.layers, own), pattern):
            return found
        if fnmatch.filter(_names(config.layers, _EXPERT_POINTS), pattern):
            problem = "this model has no experts"
        elif (number := re.match(r"layers\.([0-9]{1,9})\.", pattern)) and int(number[1]) >= config.layers:
            problem = f"the layers are 0 to {config.layers - 1}"
    raise StrataError(f"there is no point {pattern!r}: {problem}")


def _hooks_by_point(matching: Callable[[str], list[str]], hooks: Mapping[str, Hook]) -> dict[str, Hook]:
    by_point: dict[str, Hook] = {}
    for pattern, hook in hooks.items():
        for name in matching(pattern):
            if not callable(hook):
                raise StrataError(f"the hook at {pattern} must be a function of an array, not {hook!r}")
            if name.endswith(CHOSEN):
                raise StrataError(f"{name} can only be captured; a hook at the layer's router changes the choice")
            if name in by_point:
                raise StrataError(f"two hooks are at {name}, one of them as {pattern}; join them in one function")
            by_point[name] = hook
    return by_point


def point_shape(config: ModelConfig, name: str) -> tuple[int, ...]:
    """Of one row."""
    shapes: dict[str, tuple[int, ...]] = {"residual": (config.streams, config.width)} if config.hyper else {}
    if moe := config.moe:
        shapes |= {"router": (moe.experts,), CHOSEN: (moe.used,), "experts.weights": (moe.used,)}
        shapes |= {"experts.output": (moe.used, config.width)}
    return shapes.get(name.split(".", 2)[2], (config.width,))


def point_type(name: str) -> type:
    return np.int32 if name.endswith(CHOSEN) else np.float32


@dataclass(frozen=True)
class Points:
    """What one forward pass hooks and captures. Two are equal if they have the same names and the same functions."""

    hooks: tuple[tuple[str, Hook], ...] = ()
    capture: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        hooks: Mapping[str, Hook] | None = None,
        capture: Iterable[str] | None = None,
        encoder: EncoderConfig | None = None,
    ) -> "Points":
        """From a user's arguments. With an `encoder`, its points may be named too."""
        matching = functools.partial(_matching, config, encoder)
        if hooks is not None and not isinstance(hooks, Mapping):
            raise StrataError(f"hooks must map the names of points to functions, not be {hooks!r}")
        if capture is not None and (isinstance(capture, str) or not isinstance(capture, Iterable)):
            raise StrataError(f"capture must be a list of the names of points, not {capture!r}")
        captured = {name for pattern in ([] if capture is None else capture) for name in matching(pattern)}
        return cls(tuple(sorted(_hooks_by_point(matching, hooks or {}).items())), tuple(sorted(captured)))

    def __bool__(self) -> bool:
        return bool(self.hooks or self.capture)

    def of_layer(self, number: int) -> "Points":
        """That layer's, without `layers.N.` before their names, so that layers with the same ones share a program."""
        return self.within(f"layers.{number}.")

    def within(self, prefix: str) -> "Points":
        """Those whose names begin so, without that beginning."""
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
        self.points = points

    def visit(self, name: str, value: Array, rows: Rows | None = None) -> Array:
        """`value` after the point's hook. In a window the hook sees one tile at a time, dead rows included."""
        self.visited.add(name)
        if name in self.hooks:
            hook = _keeping_shape(name, self.hooks[name])
            wide = value.astype(jnp.float32)
            at_once = rows is None or (rows.chunk and not invariant.value)
            value = hook(wide) if at_once else by_tile(hook, wide)
        if name in self.points.capture:
            self.captured[name] = value.astype(point_type(name))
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
