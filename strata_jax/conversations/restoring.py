"""Reads a conversation back from disk, on other threads and a few pages at a time, so that it needs little RAM."""

import collections
import itertools
from concurrent.futures import Executor, Future
from typing import Any

from strata_jax.conversations.entries import Entries, SavedSnapshot
from strata_jax.conversations.pages import Keys
from strata_jax.runtime.work import Saved

_PAGES_IN_A_JOB = 8  # the steps of other requests stop once for each job
_JOBS_AT_ONCE = 4

type NumberedPages = dict[int, Saved]


class Restore:
    """Call `take_pages` until it is `done`. Then `snapshot` is None if a file was damaged or gone."""

    def __init__(self, entries: Entries, threads: Executor, keys: Keys, start: int, position: int) -> None:
        """The request already has its tokens before `start`."""
        self.position, self._entries, self._threads = position, entries, threads
        self.snapshot: SavedSnapshot | None = None
        self.done = False
        names = list(enumerate(entries.page_names(keys, position)))[start // entries.page_size :]
        self._unread = itertools.batched(names, _PAGES_IN_A_JOB)
        self._page_jobs: collections.deque[Future[NumberedPages | None]] = collections.deque()
        self._snapshot_job = threads.submit(entries.read_snapshot, entries.snapshot_name(keys, position), position)
        self._read_ahead()

    @property
    def awaited(self) -> Future[Any]:
        return self._page_jobs[0] if self._page_jobs else self._snapshot_job

    def _read_pages(self, names: tuple[tuple[int, str], ...]) -> NumberedPages | None:
        pages = {number: page for number, name in names if (page := self._entries.read_page(name))}
        return pages if len(pages) == len(names) else None

    def _read_ahead(self) -> None:
        for names in itertools.islice(self._unread, _JOBS_AT_ONCE - len(self._page_jobs)):
            self._page_jobs.append(self._threads.submit(self._read_pages, names))

    def take_pages(self) -> NumberedPages:
        """Those that have arrived since the last call."""
        taken: NumberedPages = {}
        while self._page_jobs and self._page_jobs[0].done():
            if (pages := self._page_jobs.popleft().result()) is None:
                self.done = True
                return {}
            taken |= pages
        self._read_ahead()
        if not self._page_jobs and self._snapshot_job.done():
            self.done, self.snapshot = True, self._snapshot_job.result()
            if self.snapshot and self.snapshot.open_page:
                taken[self.position // self._entries.page_size] = self.snapshot.open_page
        return taken
