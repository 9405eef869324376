"""Token ids to text, one at a time."""

import codecs
from collections.abc import Iterable, Sequence

from strata_jax.errors import StrataError
from strata_jax.text.tokenizer import Tokenizer


def unfinished_start(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending of `text` that could still grow into one of `markers` starts; len(text) if none can."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            earliest = min(earliest, start)
    return earliest


class TextStream:
    """One reply's text. Its pieces join to `tokenizer.decode(ids)`, cut before the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self._stop):
            raise StrataError(f"each stop string must be a string that is not empty, not {stop!r}")
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False
        self.stop_string: str | None = None  # the one that was met

    def push(self, id: int) -> str:
        """The text that is now safe to show. Part of a character, or what may begin a stop string, is held."""
        return self._release(self._tokenizer.token_bytes(id), final=False)

    def finish(self) -> str:
        """What was held."""
        return self._release(b"", final=True)

    def _release(self, data: bytes, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(data, final)
        if met := [stop for stop in self._stop if stop in text]:
            self.stopped = True
            self.stop_string = min(met, key=text.index)
            return text[: text.index(self.stop_string)]
        safe = len(text) if final else unfinished_start(text, self._stop)
        self._held = text[safe:]
        return text[:safe]
