"""How far this process is with a long read: a bar on a terminal, and figures for whoever asks."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tqdm import tqdm


@dataclass
class Reading:
    name: str  # such as "loading the draft head"
    total_bytes: int
    read_bytes: int = 0


_under_way: dict[int, Reading] = {}  # by id, the newest last


@contextlib.contextmanager
def reading(name: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to tell of bytes that were read."""
    state = Reading(name, total_bytes)

    def advance(size: int) -> None:
        size = min(size, total_bytes - state.read_bytes)
        state.read_bytes += size
        bar.update(size)

    with tqdm(total=total_bytes, desc=name, unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        _under_way[id(state)] = state
        try:
            yield advance
        finally:
            del _under_way[id(state)]


def current() -> Reading | None:
    """From any thread."""
    return next(reversed(_under_way.copy().values()), None)
