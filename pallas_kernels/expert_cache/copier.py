"""How a kernel's blocks copy experts: in pieces, each of which has all its loads in flight at once."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt

THREADS, _VECTORS = 256, 4
# Beside other work, a copy keeps just enough loads in flight to fill the link. More would hold up the others' loads.
THREADS_BESIDE = 4096


def pieces_of(words: int, threads: int = THREADS) -> int:
    return math.ceil(words / (4 * threads * _VECTORS))


class Place(NamedTuple):
    """Where an expert begins."""

    buffer: simt.Buffer
    row: Array


def copy_piece(
    piece: Any, words: range, source: Place, target: Place, threads: int = THREADS, evicted: Place | None = None
) -> None:
    """What the target held goes to `evicted`, if that is given."""
    places = [words.start + 4 * ((piece * _VECTORS + i) * threads + simt.thread_index()) for i in range(_VECTORS)]

    def load(where: Place) -> list[list[Array]]:
        return [simt.load(*where, place, words=4, mask=place < words.stop, once=True) for place in places]

    def store(where: Place, held: list[list[Array]]) -> None:
        for place, values in zip(places, held, strict=True):
            simt.store(*where, place, values=values, mask=place < words.stop)

    arriving = load(source)
    leaving = load(target) if evicted else []
    store(target, arriving)
    if evicted:
        store(evicted, leaving)


class _Turn(NamedTuple):
    """A block's next piece."""

    number: Array  # among the pieces of all moves
    source_row: Array  # -1 after the last
    target_row: Array


class Copier(NamedTuple):
    """Inside a kernel, whose first so many `blocks` take the listed experts' pieces in turn."""

    source: simt.Buffer
    target: simt.Buffer
    moves: simt.Buffer
    blocks: int
    threads: int = THREADS
    swap: bool = False

    def copy(self, words: range, first: Any = 0, end: Array | None = None, landing: simt.Buffer | None = None) -> None:
        """The moves from `first` on. With a `landing`, the experts come from its rows, in their order."""
        pieces = pieces_of(len(words), self.threads)

        def turn_at(number: Array) -> _Turn:
            move = jnp.minimum(simt.divide(number, pieces)[0], self.moves.shape[0] - 1)
            return _Turn(number, *simt.load(self.moves, move, words=2))

        def is_due(turn: _Turn) -> Array:
            return turn.source_row >= 0 if end is None else turn.number < end * pieces

        def take(turn: _Turn) -> _Turn:
            following, (move, piece) = turn_at(turn.number + self.blocks), simt.divide(turn.number, pieces)
            slot, target = Place(self.source, turn.source_row), Place(self.target, turn.target_row)
            origin = slot if landing is None else Place(landing, move - first)
            copy_piece(piece, words, origin, target, self.threads, evicted=slot if self.swap else None)
            return following

        lax.while_loop(is_due, take, turn_at(first * pieces + simt.block_index()))
