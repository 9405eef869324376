"""Who holds each page of K/V, and whether it lies on the devices or in RAM. It only keeps the books.

A page is *pinned* while a running request uses it. One that is merely held, by a snapshot or by a request that waits,
is *idle*, and gives up its frame when that is needed.
"""

import array
import hashlib
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from strata_jax.runtime.work import PageCopy, Saved
from strata_jax.text.pictures import PlacedPicture

_NO_TOKEN = -1


class Keys:
    """A chain of hashes over a text. Equal keys mean the same scope, tokens and pictures from the start."""

    def __init__(
        self, scope: str, tokens: Sequence[int], page_size: int, pictures: Sequence[PlacedPicture] = ()
    ) -> None:
        """`tokens` may grow."""
        self._tokens, self._page_size = tokens, page_size
        self._digests = {each.start: each.picture.digest for each in pictures}
        self._chain = [hashlib.sha256(scope.encode(errors="surrogatepass")).digest()]

    def _extended(self, first: int, last: int) -> bytes:
        digest = hashlib.sha256(self._chain[first // self._page_size])
        digest.update(array.array("i", self._tokens[first : last + 1]))
        for start, picture in self._digests.items():
            if first <= start <= last:  # even its first token depends on all its pixels
                digest.update(array.array("i", [_NO_TOKEN, start]).tobytes() + picture)
        return digest.digest()

    def up_to(self, position: int) -> bytes:
        """Of the state before that position. It covers the token there too, which the draft head has read."""
        while (first := len(self._chain) * self._page_size) <= position:
            self._chain.append(self._extended(first - self._page_size, first))
        return self._extended(position - position % self._page_size, position)


@dataclass(eq=False)
class Page:
    frame: int | None = None  # None while it is only in RAM
    in_ram: Saved | None = None  # a full page keeps its copy when it returns, as it cannot change
    holders: int = 0
    pins: int = 0
    key: bytes | None = None  # once it is full
    filled: int = 0  # the positions that snapshots rely on
    has_writer: bool = False


class PagePool:
    def __init__(self, frames: int) -> None:
        self.frames = frames
        self._free = list(range(frames))  # a heap, so that the pages stay together and take few experts' slots
        self.idle: dict[Page, None] = {}  # on the devices, the longest unused first
        self.in_ram: set[Page] = set()
        self._by_key: dict[bytes, Page] = {}
        self._copies: list[PageCopy] = []
        self._frames_changed = False

    @property
    def room(self) -> int:
        """How many more pages can be pinned."""
        return len(self._free) + len(self.idle)

    def take_copies(self) -> list[PageCopy]:
        """Those due since the last call, without the saves of pages that have been dropped since."""
        copies, self._copies = self._copies, []
        needed = {page.in_ram for page in self.in_ram} | {copy.source for copy in copies} if copies else set()
        return [copy for copy in copies if isinstance(copy.target, int) or copy.target in needed]

    def take_frames_in_use(self) -> frozenset[int] | None:
        """None if they are as at the last call."""
        changed, self._frames_changed = self._frames_changed, False
        return frozenset(range(self.frames)).difference(self._free) if changed else None

    # Frames

    def _take_frame(self) -> int:
        if not self._free:
            self.displace(next(iter(self.idle)))
        self._frames_changed = True
        return heapq.heappop(self._free)

    def _give_up_frame(self, page: Page) -> None:
        if page.frame is not None:
            del self.idle[page]
            heapq.heappush(self._free, page.frame)
            page.frame, self._frames_changed = None, True

    def _forget_copy(self, page: Page) -> None:
        page.in_ram = None
        self.in_ram.discard(page)

    def displace(self, page: Page) -> None:
        """Move an idle page to RAM."""
        assert page.frame is not None
        if page.in_ram is None:
            page.in_ram = Saved()
            self.in_ram.add(page)
            self._copies.append(PageCopy(page.frame, page.in_ram))
        self._give_up_frame(page)

    def drop_spare_copies(self, count: int) -> None:
        """Up to so many, of pages that are on the devices too."""
        for page in [each for each in self.in_ram if each.frame is not None][:count]:
            self._forget_copy(page)

    # Holders

    def new(self, beginning: Page | None = None) -> Page:
        """A held and pinned page for one request to write. It starts as a copy of `beginning`."""
        frame = self._take_frame()  # first, as it may be that very page's
        if beginning:
            source = beginning.in_ram if beginning.frame is None else beginning.frame
            assert source is not None
            self._copies.append(PageCopy(source, frame))
        return Page(frame, holders=1, pins=1, has_writer=True)

    def fill(self, page: Page, contents: Saved) -> None:
        """Of a pinned page that one request writes."""
        assert page.frame is not None
        self._copies.append(PageCopy(contents, page.frame))

    def hold(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.holders += 1

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.holders -= 1
            if not page.holders:
                self._give_up_frame(page)
                self._forget_copy(page)
                if page.key:
                    del self._by_key[page.key]

    def pin(self, pages: Sequence[Page]) -> None:
        """There must be `room` for those that are not pinned yet."""
        for page in pages:
            page.pins += 1
            self.idle.pop(page, None)
        for page in pages:
            if page.frame is None and page.in_ram:
                page.frame = self._take_frame()
                self._copies.append(PageCopy(page.in_ram, page.frame))
            if page.key is None:
                self._forget_copy(page)

    def unpin(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):  # so a text's beginning, which others may share, stays longest
            page.pins -= 1
            if not page.pins:
                self.idle[page] = None

    def seal(self, page: Page, key: bytes) -> Page:
        """The one page for this key: `page`, which is now full, unless another with the same text came first."""
        if self._by_key.setdefault(key, page) is page:
            page.key = key
        return self._by_key[key]
