"""The level below RAM, as the scheduler sees it. docs/conversations.md says what it promises."""

from collections.abc import Sequence
from concurrent import futures

from strata_jax.conversations.entries import Entries, Store
from strata_jax.conversations.pages import Keys
from strata_jax.conversations.prefix_cache import SHORTEST
from strata_jax.conversations.restoring import Restore
from strata_jax.conversations.saving import Saver
from strata_jax.runtime.work import StateLayout

_PATIENCE_SECONDS = 0.01  # after which the engine looks for new requests


class Disk:
    def __init__(self, store: Store, layout: StateLayout, page_size: int, threads: futures.Executor) -> None:
        self._entries, self._threads = Entries(store, layout, page_size), threads
        self.saver = Saver(self._entries)

    def refresh(self) -> None:
        """Learn what other processes have saved and evicted."""
        self._entries.folder.refresh()

    def restore(self, keys: Keys, start: int, length: int) -> Restore | None:
        """Begin to read the longest snapshot past `start` that begins a prompt of that length and has all its pages."""
        entries = self._entries
        names, first_missing = entries.folder.names, start // entries.page_size
        while (first_missing + 1) * entries.page_size < length and entries.page_name(keys, first_missing) in names:
            first_missing += 1
        within_reach = range(start + SHORTEST, min(length, (first_missing + 1) * entries.page_size))
        for position in sorted(entries.snapshot_positions(), reverse=True):
            if position in within_reach and entries.snapshot_name(keys, position) in names:
                return Restore(entries, self._threads, keys, start, position)
        return None

    def wait(self, restores: Sequence[Restore]) -> None:
        """For an engine that has nothing else to do: briefly, until a read or a write has ended."""
        if restores:
            futures.wait([each.awaited for each in restores], _PATIENCE_SECONDS, futures.FIRST_COMPLETED)
        else:
            self.saver.writer_is_free.wait(_PATIENCE_SECONDS)
