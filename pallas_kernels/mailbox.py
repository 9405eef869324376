"""A queue of messages in host RAM, with one sender and one receiver. Either may be a program that is already queued.

The memory is int32[1 + depth, width]. Row 0 holds the counters. Message n is in row 1 + n % depth: its length, and
then its words. The sender must not be more than `depth` messages ahead; nothing checks that.

In a program, `post` and `receive` each take a token, int32[1], and return the next. That keeps them in order.
"""

import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt

_POSTED, _TAKEN, _CLOSED, _EXPIRED = range(4)  # columns of row 0
_BODY = 4  # the column at which a message's words begin, so that they move as 16-byte vectors
_THREADS, _VECTORS = 512, 4  # each thread has so many vectors in flight, to cover the link's latency
_POLL_SECONDS = 1e-4

_BY_NUMBER: weakref.WeakValueDictionary[int, "Mailbox"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def padded_size(words: int) -> int:
    """A message is whole 16-byte vectors."""
    return 4 * math.ceil(words / 4)


def mailbox_shape(depth: int, words: int) -> tuple[int, int]:
    """Of the memory for `depth` messages of up to `words` words."""
    return 1 + depth, _BODY + padded_size(words)


class Mailbox:
    """The host's access to the memory, which starts as zeros."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        self.number = next(_NUMBERS)
        self._counters = memory[0]
        _BY_NUMBER[self.number] = self

    def _row(self, message: int) -> np.ndarray:
        return self.memory[1 + message % (len(self.memory) - 1)]

    @property
    def expired(self) -> bool:
        """Whether a program has given up waiting for a message."""
        return bool(self._counters[_EXPIRED])

    def post(self, words: np.ndarray) -> None:
        row = self._row(self._counters[_POSTED])
        row[0] = len(words)
        row[_BODY : _BODY + len(words)] = words
        self._counters[_POSTED] += 1

    def take(self) -> np.ndarray | None:
        """The oldest message, if there is one."""
        if self._counters[_POSTED] == self._counters[_TAKEN]:
            return None
        row = self._row(self._counters[_TAKEN])
        words = row[_BODY : _BODY + row[0]].copy()
        self._counters[_TAKEN] += 1
        return words

    def wait(self, milliseconds: int) -> np.ndarray | None:
        """What `receive` does, in NumPy."""
        deadline = time.monotonic() + milliseconds / 1e3
        while not self._counters[_CLOSED]:
            if (words := self.take()) is not None:
                return words
            if time.monotonic() > deadline:
                self._counters[_EXPIRED] = 1
                break
            time.sleep(_POLL_SECONDS)
        return None

    def close(self) -> None:
        """Every `receive` now ends at once, with no message."""
        self._counters[_CLOSED] = 1

    def clear(self) -> None:
        """Drop all messages and open again. No program may be using the mailbox."""
        self._counters[:] = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Port:
    """A program's access to a mailbox.

    With `kernels`, `target` is the memory, registered with the driver. Otherwise it is a `Mailbox.number`, and the
    program calls back into Python.
    """

    target: Array
    kernels: bool = field(metadata={"static": True})


def _copy(size: int, read: Callable[[Array], list[Array]], write: Callable[[Array, list[Array]], None]) -> None:
    def one_pass(number: Array, _: None) -> None:
        places = [4 * ((number * _VECTORS + i) * _THREADS + simt.thread_index()) for i in range(_VECTORS)]
        for place, values in zip(places, [read(place) for place in places], strict=True):
            write(place, values)

    lax.fori_loop(0, math.ceil(size / (4 * _VECTORS * _THREADS)), one_pass, None)


def _row_of(box: simt.Buffer, message: Array) -> Array:
    return 1 + simt.divide(message, box.shape[0] - 1)[1]


def post_kernel(memory: SimpleNamespace) -> None:
    box, size, first = memory.box, memory.words.shape[0], simt.thread_index() == 0
    [posted] = simt.load(box, 0, _POSTED, words=1, volatile=True)
    row = _row_of(box, posted)

    def write(place: Array, values: list[Array]) -> None:
        simt.store(box, row, place, values=values, offset=_BODY, mask=place < size, volatile=True)

    _copy(size, lambda place: simt.load(memory.words, place, words=4, mask=place < size), write)
    simt.store(box, row, values=[jnp.int32(size)], mask=first, volatile=True)
    simt.store(memory.token, values=[posted], mask=first)
    simt.barrier()

    @simt.when(simt.thread_index() < simt.WARP)
    def _() -> None:
        simt.fence()  # the words must be there before the count says so
        simt.store(box, 0, _POSTED, values=[posted + 1], mask=first, volatile=True)


def receive_kernel(memory: SimpleNamespace, milliseconds: int) -> None:
    box, size, first = memory.box, memory.words.shape[0], simt.thread_index() == 0

    @simt.when(simt.thread_index() < simt.WARP)
    def _() -> None:
        wanted, began = simt.load_one(memory.wanted) != 0, simt.milliseconds()

        def look(_: object = None) -> list[Array]:
            return simt.load(box, 0, words=4, mask=wanted, volatile=True)

        def empty(counters: list[Array]) -> Array:
            return wanted & (counters[_CLOSED] == 0) & (counters[_POSTED] == counters[_TAKEN])

        def keeps_waiting(counters: list[Array]) -> Array:
            return empty(counters) & (simt.shuffle(simt.milliseconds() - began, 0) < milliseconds)

        counters = lax.while_loop(keeps_waiting, look, look())
        simt.store(box, 0, _EXPIRED, values=[jnp.int32(1)], mask=first & empty(counters), volatile=True)
        arrived = (counters[_CLOSED] == 0) & (counters[_POSTED] != counters[_TAKEN])
        simt.fence()  # the words are read after the count
        simt.store(memory.found, values=[jnp.where(arrived, counters[_TAKEN], -1)], mask=first)

    simt.barrier()
    message = simt.load_one(memory.found)
    row = _row_of(box, jnp.maximum(message, 0))
    [length] = simt.load(box, row, words=1, mask=message >= 0, volatile=True)

    def read(place: Array) -> list[Array]:
        return simt.load(box, row, place, words=4, offset=_BODY, mask=place < length, volatile=True)

    _copy(size, read, lambda place, values: simt.store(memory.words, place, values=values, mask=place < size))
    simt.barrier()
    simt.store(box, 0, _TAKEN, values=[message + 1], mask=first & (message >= 0), volatile=True)
    simt.store(memory.token, values=[message], mask=first)


def _post_from_callback(number: np.ndarray, token: np.ndarray, words: np.ndarray) -> np.ndarray:
    _BY_NUMBER[int(number)].post(np.asarray(words))
    return np.asarray(token)


def _receive_from_callback(
    number: np.ndarray, token: np.ndarray, wanted: np.ndarray, *, size: int, milliseconds: int
) -> tuple[np.ndarray, np.ndarray]:
    words = np.zeros(size, np.int32)
    if np.asarray(wanted).any() and (message := _BY_NUMBER[int(number)].wait(milliseconds)) is not None:
        words[: len(message)] = message
    return words, np.asarray(token)


def post(port: Port, token: Array, words: Array) -> Array:
    """Send int32[a multiple of 4]. Returns the next token."""
    if not port.kernels:
        return jax.pure_callback(_post_from_callback, token, port.target, token, words)
    inputs = {"box": port.target, "words": words}
    launched = simt.launch(
        post_kernel, "post", "cuda", blocks=1, threads=_THREADS, inputs=inputs, state={"token": token}
    )
    return launched.token


def receive(port: Port, token: Array, wanted: Array | bool, *, size: int, milliseconds: int) -> tuple[Array, Array]:
    """Wait for a message, and return it as int32[size] with the next token. Lengths are multiples of 4.

    A shorter message is followed by zeros. All are zeros if none is `wanted`, if the mailbox is closed, or if none
    comes in time.
    """
    words, wanted = jax.ShapeDtypeStruct((size,), jnp.int32), jnp.asarray(wanted, jnp.int32).reshape(1)
    if not port.kernels:
        callback = functools.partial(_receive_from_callback, size=size, milliseconds=milliseconds)
        return jax.pure_callback(callback, (words, token), port.target, token, wanted)
    launched = simt.launch(
        functools.partial(receive_kernel, milliseconds=milliseconds),
        "receive",
        "cuda",
        blocks=1,
        threads=_THREADS,
        inputs={"box": port.target, "wanted": wanted},
        state={"token": token},
        outputs={"words": words},
        shared={"found": jax.ShapeDtypeStruct((1,), jnp.int32)},
    )
    return launched.words, launched.token
