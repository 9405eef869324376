"""A place is a device together with the process that drives it: this one, or a worker."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from strata_jax.errors import StrataError
from strata_jax.placement.devices import Capability


class Place(abc.ABC):
    """Arguments are values on the host, or what this place has returned before."""

    capability: Capability
    ended: StrataError | None = None  # why it can do no more

    @abc.abstractmethod
    def make(self, build: Callable[..., Any], /, *arguments: Any) -> Any:
        """`build(*arguments)`, an object that stays there."""

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Queue work whose result is a tree of arrays, which stay there."""

    @abc.abstractmethod
    def ask(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Wait for a result that is a value on the host."""

    def check(self) -> None:  # noqa: B027
        """Raise the error of any work that has failed there unseen."""

    def recover(self) -> None:  # noqa: B027
        """Forget such an error, if the place can go on."""

    def close(self) -> None:  # noqa: B027
        """End its process, if it has its own."""


class ThisProcess(Place):
    def __init__(self, capability: Capability) -> None:
        self.capability = capability

    def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options)

    make = ask = call


def invoke(target: Any, method: str, /, *arguments: Any, **options: Any) -> Any:
    return getattr(target, method)(*arguments, **options)


def wait_for(tree: Any) -> None:
    jax.block_until_ready(tree)


def fetch[T](tree: T) -> T:
    return jax.device_get(tree)


def is_ready(array: Any) -> bool:
    return array.is_ready()


@dataclass(frozen=True)
class Placed[T]:
    """An object in its place. `placed.call(Class.method, ...)` is `Place.call` of that method."""

    place: Place
    target: T  # or what stands for it, if it is in a worker

    def make[U](self, method: Callable[..., U], /, *arguments: Any) -> "Placed[U]":
        return Placed(self.place, self.place.make(invoke, self.target, method.__name__, *arguments))

    def call[U](self, method: Callable[..., U], /, *arguments: Any, **options: Any) -> U:
        return self.place.call(invoke, self.target, method.__name__, *arguments, **options)

    def ask[U](self, method: Callable[..., U], /, *arguments: Any, **options: Any) -> U:
        return self.place.ask(invoke, self.target, method.__name__, *arguments, **options)
