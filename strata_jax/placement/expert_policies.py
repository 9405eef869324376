"""Policies for the expert cache. Each is a `pallas_kernels.expert_cache.Policy`, as a user's own would be."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache import Policy
from strata_jax.errors import StrataError


class LastUses(NamedTuple):
    windows: Array  # int32[]
    last_use: Array  # float32[layers, experts], counted in layers' turns


@dataclass(frozen=True)
class LeastRecentlyUsed:
    def start(self, layers: int, experts: int) -> LastUses:
        return LastUses(jnp.int32(0), jnp.zeros((layers, experts), jnp.float32))

    def observe(self, history: LastUses, used: Array) -> LastUses:
        windows, layers = history.windows + 1, len(used)
        turn = windows.astype(jnp.float32) * layers + jnp.arange(layers)
        return LastUses(windows, jnp.where(used, turn[:, None], history.last_use))

    def priority(self, history: LastUses) -> Array:
        return history.last_use


class CountedUses(NamedTuple):
    windows: Array  # int32[]
    counts: Array  # float32[layers, experts]
    age: Array  # likewise, in windows


@dataclass(frozen=True)
class DecayedLfru:
    """Uses divided by age. The counts are halved now and then, or an old topic's experts would never leave."""

    windows_per_halving: int = 170

    def start(self, layers: int, experts: int) -> CountedUses:
        zeros = jnp.zeros((layers, experts), jnp.float32)
        return CountedUses(jnp.int32(0), counts=zeros, age=zeros)

    def observe(self, history: CountedUses, used: Array) -> CountedUses:
        windows = history.windows + 1
        decay = jnp.where(windows % self.windows_per_halving == 0, 0.5, 1)
        return CountedUses(windows, counts=(history.counts + used) * decay, age=jnp.where(used, 0, history.age + 1))

    def priority(self, history: CountedUses) -> Array:
        return history.counts / (history.age + 1)


class Averages(NamedTuple):
    of_use: Array  # float32[time scales, layers, experts]
    of_one: Array  # float32[time scales, 1, 1]: what they would be for an expert that every window used


@dataclass(frozen=True)
class MovingAverages:
    """An expert's chance of being used by the next window, as a blend of exponential moving averages.

    The three follow the last token, the sentence and the topic.
    """

    half_lives: tuple[float, ...] = (1, 8, 128)  # in windows
    weights: tuple[float, ...] = (0.25, 0.25, 0.5)

    def start(self, layers: int, experts: int) -> Averages:
        scales = len(self.half_lives)
        return Averages(jnp.zeros((scales, layers, experts), jnp.float32), jnp.zeros((scales, 1, 1), jnp.float32))

    def observe(self, history: Averages, used: Array) -> Averages:
        decay = jnp.array([0.5 ** (1 / windows) for windows in self.half_lives], jnp.float32)[:, None, None]
        return Averages(decay * history.of_use + (1 - decay) * used, decay * history.of_one + (1 - decay))

    def priority(self, history: Averages) -> Array:
        rates = history.of_use / jnp.maximum(history.of_one, 1e-9)  # so that the slow ones count from the start
        return (jnp.array(self.weights, jnp.float32)[:, None, None] * rates).sum(0)


POLICIES: dict[str, Policy] = {"ema": MovingAverages(), "lfru": DecayedLfru(), "lru": LeastRecentlyUsed()}
DEFAULT = "ema"


def check_policy(policy: Policy, layers: int, experts: int, *, in_worker: bool = False) -> None:
    """Refuse a user's policy before loading, and not in the middle of a trace."""
    name = f"the expert policy {type(policy).__name__}"
    try:
        hash(policy)
        history = jax.eval_shape(lambda: policy.start(layers, experts))
        later = jax.eval_shape(policy.observe, history, jax.ShapeDtypeStruct((layers, experts), bool))
        priority = jax.eval_shape(policy.priority, history)
    except Exception as error:
        raise StrataError(f"{name} must be hashable and run under jax.jit: {error}") from error

    def described(tree: Any) -> Any:
        return jax.tree.map(lambda each: f"{each.dtype}{list(each.shape)}", tree)

    if described(later) != described(history):
        raise StrataError(f"{name} starts with a history of {described(history)}, but observes {described(later)}")
    if getattr(priority, "shape", None) != (layers, experts):
        raise StrataError(f"{name} must give a priority of shape [{layers}, {experts}], not {described(priority)}")
    importable = type(policy).__module__ != "__main__" and "<locals>" not in type(policy).__qualname__
    if in_worker and not importable:
        raise StrataError(f"{name} must be defined in a module that a worker process can import")
