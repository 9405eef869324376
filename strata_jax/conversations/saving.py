"""Takes pages and snapshots to disk, a batch at a time. Only the copy to RAM is on the engine's thread.

What waits for its turn is not held. If the pool drops it first, it is not saved.
"""

import functools
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from strata_jax.conversations.entries import Entries, SavedSnapshot
from strata_jax.conversations.pages import Keys, Page
from strata_jax.conversations.prefix_cache import Path, Snapshot
from strata_jax.runtime.work import PageCopy, Saved, Work

logger = logging.getLogger(__name__)

_PAGES_IN_A_BATCH = 16  # those of the largest default chunk

type _Batch = dict[str, Saved | SavedSnapshot]


def _run_jobs(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # and with it the batch's arrays


def _is_dropped(held: Page | Snapshot) -> bool:
    last_page = held if isinstance(held, Page) else held.pages[-1]
    return not last_page.holders


class Saver:
    def __init__(self, entries: Entries) -> None:
        self._entries, self._folder = entries, entries.folder
        # By name, the oldest first. Weakly, or behind a slow disk snapshots would pile up past --reuse-memory.
        self._waiting: dict[str, weakref.ref[Page | Snapshot]] = {}
        self._last_used: dict[str, float] = {}  # for the files to be told
        self._batch: _Batch | None = None  # while the runner copies it
        self._has_warned_of_length = False
        self.writer_is_free = threading.Event()
        self.writer_is_free.set()
        # It starts now, since Python starts no thread once it is exiting, when the last turn is still to be saved.
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=_run_jobs, args=(self._jobs,), name="strata-jax saver", daemon=True).start()

    def __del__(self) -> None:
        self._jobs.put(None)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._last_used) or not self.writer_is_free.is_set()

    # What is to be saved

    def _fits(self, length: int) -> bool:
        """Otherwise its end would evict its beginning."""
        entries = self._entries
        fits = length // entries.page_size * entries.page_bytes + entries.snapshot_bytes <= self._folder.limit
        if not fits and not self._has_warned_of_length:
            self._has_warned_of_length = True
            logger.warning("a conversation of %d tokens is not saved, as it is larger than --reuse-disk", length)
        return fits

    def _add(self, name: str, held: Page | Snapshot) -> None:
        self._last_used[name] = time.time()
        if name not in self._folder.names:
            self._waiting[name] = weakref.ref(held)

    def add_pages(self, keys: Keys, pages: Sequence[Page], positions: range, length: int) -> None:
        """Those that these positions fill up, of a text of that length."""
        if not (self._folder.can_write and self._fits(length)):
            return
        size = self._entries.page_size
        for number in range(positions.start // size, positions.stop // size):
            pages[number].filled = size  # or another text could go on in it before it is copied
            self._add(self._entries.page_name(keys, number), pages[number])

    def add_path(self, keys: Keys, path: Path) -> None:
        """Where its next turn or a new session may start. Its earlier turns become the first to be evicted."""
        if not (self._folder.can_write and path.snapshots and self._fits(path.length)):
            return
        branch_points = [each for each in path.snapshots if each.branch_point]
        wanted = [*reversed(path.ends), *branch_points[:1]]
        self.add_pages(keys, path.snapshots[-1].pages, range(path.length), path.length)
        room = self._folder.limit - path.length // self._entries.page_size * self._entries.page_bytes
        for snapshot in wanted[: room // self._entries.snapshot_bytes]:
            self._add(self._entries.snapshot_name(keys, snapshot.num_computed), snapshot)
        for snapshot in path.snapshots:
            if snapshot not in wanted and not snapshot.branch_point:
                self._last_used[self._entries.snapshot_name(keys, snapshot.num_computed)] = 0

    def forget_all(self) -> None:
        self._waiting, self._last_used, self._batch = {}, {}, None

    # A batch's way

    def _in_ram(self, page: Page, work: Work) -> Saved:
        if page.in_ram:
            return page.in_ram
        assert page.frame is not None
        work.page_copies.append(PageCopy(page.frame, copy := Saved()))
        return copy

    def add_copies(self, work: Work) -> None:
        """Have this work bring the next batch to RAM, unless the last is still being written."""
        if not self.busy or not self.writer_is_free.is_set():
            return
        batch: _Batch = {}
        self._batch = batch
        while self._waiting and len(batch) < _PAGES_IN_A_BATCH:
            name = next(iter(self._waiting))
            held = self._waiting.pop(name)()
            if held is None or _is_dropped(held) or name in self._folder.names:
                continue
            if isinstance(held, Page):
                batch[name] = self._in_ram(held, work)
                continue
            open_page = self._in_ram(held.pages[-1], work) if held.num_computed % self._entries.page_size else None
            batch[name] = SavedSnapshot(held.state_position, held.recurrent_state, open_page)
            work.snapshot_to_ram = held.recurrent_state
            break  # it is as large as a batch of pages

    def write_copied(self) -> None:
        """Once that work is done, and has lost nothing."""
        if self._batch is not None:
            self.writer_is_free.clear()
            self._jobs.put(functools.partial(self._write, self._batch, self._last_used))
            self._batch, self._last_used = None, {}

    def _write(self, batch: _Batch, last_used: dict[str, float]) -> None:
        """On the writer's thread."""
        try:
            for name, moment in last_used.items():
                self._folder.mark(name, last_used=moment)
            stored = {}
            for name, each in batch.items():
                if isinstance(each, Saved):
                    stored[name] = self._entries.page_parts(each)
                elif each.recurrent_state.arrays is not None:  # or the runner could not make it, and has said so
                    stored[name] = self._entries.snapshot_parts(each)
            self._folder.write(stored)
        except Exception:
            self._folder.can_write = False
            logger.exception("conversations are no longer saved")
        finally:
            self.writer_is_free.set()
