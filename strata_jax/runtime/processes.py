"""The process that drives a device, this one or a worker, and the objects that it keeps."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate

import jax

from strata_jax.errors import StrataError
from strata_jax.placement.devices import Capability


class Process(abc.ABC):
    """Arguments are values on the host, or what this process has returned before."""

    capability: Capability
    ended: StrataError | None = None  # why it can do no more

    @abc.abstractmethod
    def make[**P, U](self, build: Callable[P, U], /, *arguments: P.args, **options: P.kwargs) -> U:
        """`build(*arguments)`, an object that stays there."""

    @abc.abstractmethod
    def call[**P, U](self, function: Callable[P, U], /, *arguments: P.args, **options: P.kwargs) -> U:
        """Queue work whose result is a tree of arrays, which stay there."""

    @abc.abstractmethod
    def ask[**P, U](self, function: Callable[P, U], /, *arguments: P.args, **options: P.kwargs) -> U:
        """Wait for a result that is a value on the host."""

    def check(self) -> None:  # noqa: B027
        """Raise the error of any work that has failed there unseen."""

    def recover(self) -> None:  # noqa: B027
        """Forget such an error, if the process can go on."""

    def close(self) -> None:  # noqa: B027
        """End it, if it is a worker."""


class ThisProcess(Process):
    def __init__(self, capability: Capability) -> None:
        self.capability = capability

    def call[**P, U](self, function: Callable[P, U], /, *arguments: P.args, **options: P.kwargs) -> U:
        return function(*arguments, **options)

    make = ask = call


def invoke(target: object, method: str, /, *arguments: object, **options: object) -> Any:
    return getattr(target, method)(*arguments, **options)


def wait_for(tree: object) -> None:
    jax.block_until_ready(tree)


def fetch[T](tree: T) -> T:
    return jax.device_get(tree)


def is_ready(array: Any) -> bool:
    return array.is_ready()


@dataclass(frozen=True)
class Placed[T]:
    """An object in its process. `placed.call(Class.method, ...)` is `Process.call` of that method."""

    process: Process
    target: T  # or what stands for it, if it is in a worker

    def make[**P, U](self, method: Callable[Concatenate[T, P], U], /, *given: P.args, **named: P.kwargs) -> "Placed[U]":
        return Placed(self.process, self.process.make(invoke, self.target, method.__name__, *given, **named))

    def call[**P, U](self, method: Callable[Concatenate[T, P], U], /, *given: P.args, **named: P.kwargs) -> U:
        return self.process.call(invoke, self.target, method.__name__, *given, **named)

    def ask[**P, U](self, method: Callable[Concatenate[T, P], U], /, *given: P.args, **named: P.kwargs) -> U:
        return self.process.ask(invoke, self.target, method.__name__, *given, **named)
