"""Pages and snapshots as entries of the folder. Their parts are named by layer, so any placement can read them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strata_jax.conversations.folder import Folder, bytes_to_store
from strata_jax.conversations.pages import Keys
from strata_jax.runtime.work import Part, Saved, StateLayout

type Parts = dict[str, memoryview]

_STATE_POSITION = Part("state_position", (), np.dtype(np.int32))


class Store(NamedTuple):
    folder: Folder
    identity: bytes  # of the engines that can use each other's entries


class SavedSnapshot(NamedTuple):
    state_position: int
    recurrent_state: Saved
    open_page: Saved | None  # the last, unless that is full and so an entry of its own


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _array(part: Part, stored: Mapping[str, bytes]) -> np.ndarray:
    return np.frombuffer(stored[part.name], part.dtype).reshape(part.shape)


def _sizes(places: Iterable[Sequence[Part]]) -> dict[str, int]:
    return {part.name: part.nbytes for parts in places for part in parts}


class Entries:
    def __init__(self, store: Store, layout: StateLayout, page_size: int) -> None:
        self.folder, self.page_size = store.folder, page_size
        self._identity, self._layout = store.identity, layout
        self._page_sizes = _sizes(layout.page)
        self._state_sizes = _sizes([*layout.recurrent, [_STATE_POSITION]])
        self.page_bytes = bytes_to_store(self._page_sizes.values())
        self.snapshot_bytes = self.page_bytes + bytes_to_store(self._state_sizes.values())

    # Names

    def _stem(self, key: bytes) -> str:
        return hashlib.sha256(self._identity + key).hexdigest()

    def page_name(self, keys: Keys, number: int) -> str:
        return f"{self._stem(keys.up_to((number + 1) * self.page_size))}.page"

    def page_names(self, keys: Keys, position: int) -> list[str]:
        """Of the full pages before a position."""
        return [self.page_name(keys, number) for number in range(position // self.page_size)]

    def snapshot_name(self, keys: Keys, position: int) -> str:
        return f"{self._stem(keys.up_to(position))}.{position}.snapshot"

    def snapshot_positions(self) -> set[int]:
        """Of all snapshots in the folder, whoever's they are."""
        return {int(name.split(".")[1]) for name in self.folder.names.copy() if name.endswith(".snapshot")}

    # Writing

    def page_parts(self, page: Saved) -> Parts:
        stored: Parts = {}
        for parts, share in zip(self._layout.page, page.arrays, strict=True):
            ends = np.cumsum([part.shape[0] for part in parts])
            stored |= {part.name: _bytes(rows) for part, rows in zip(parts, np.split(share, ends[:-1]), strict=True)}
        return stored

    def snapshot_parts(self, snapshot: SavedSnapshot) -> Parts:
        stored = self.page_parts(snapshot.open_page) if snapshot.open_page else {}
        for parts, arrays in zip(self._layout.recurrent, snapshot.recurrent_state.arrays, strict=True):
            stored |= {part.name: _bytes(array) for part, array in zip(parts, arrays, strict=True)}
        return stored | {_STATE_POSITION.name: _bytes(np.array(snapshot.state_position, _STATE_POSITION.dtype))}

    # Reading. An entry that is gone or damaged gives None.

    def _page(self, stored: Mapping[str, bytes]) -> Saved:
        return Saved([np.concatenate([_array(part, stored) for part in parts]) for parts in self._layout.page])

    def read_page(self, name: str) -> Saved | None:
        stored = self.folder.read(name, self._page_sizes)
        return None if stored is None else self._page(stored)

    def read_snapshot(self, name: str, position: int) -> SavedSnapshot | None:
        has_open_page = position % self.page_size > 0
        stored = self.folder.read(name, self._state_sizes | (self._page_sizes if has_open_page else {}))
        if stored is None:
            return None
        return SavedSnapshot(
            state_position=int(_array(_STATE_POSITION, stored)),
            recurrent_state=Saved([[_array(part, stored) for part in parts] for parts in self._layout.recurrent]),
            open_page=self._page(stored) if has_open_page else None,
        )
