"""The pictures in a request. Each is shown to the model, replaced by a note, or is the cause of a refusal.

A client sends its whole history at every turn. So only a picture that its user has just sent is ever refused.
"""

import base64
import collections
import hashlib
import math
import threading
from dataclasses import dataclass, field
from typing import Any

from strata_jax.server.errors import ApiError
from strata_jax.text import ChatTemplate, Picture
from strata_jax.text.interruption import stop_if_abandoned
from strata_jax.text.messages import Part
from strata_jax.text.pictures import PictureError
from strata_jax.text.schemas import at

NOT_INLINE = "this server never fetches a URL or opens a file; send the picture itself, in base64 or as a data URL"

# The exact cause may name this machine's folders, so it is only in the log.
_NO_ENCODER = "the model was loaded without a picture encoder; send only text, or start the server with --mmproj"
_BASE64_BEGINNINGS = ("iVBOR", "/9j/", "UklGR", "R0lGOD")  # of PNG, JPEG, WebP and GIF
_SENDERS = {"user": "The user sent", "tool": "The tool returned"}
_CONVERSATIONS_KEPT = 2  # each with as many pictures as are shown
_DECODING = threading.Semaphore(2)  # the largest picture needs a gigabyte meanwhile


@dataclass(frozen=True)
class SentPicture:
    """As it came, not yet decoded."""

    where: str  # in the request
    base64: str = field(default="", repr=False)
    problem: str | None = None  # why it cannot be used, if that is known already

    @property
    def part(self) -> Part:
        return {"type": "image", "image": self}

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.base64.encode(errors="replace")).hexdigest()


def sent_in_base64(data: Any, where: str) -> SentPicture:
    """With or without a data URL's heading. The stated media type is not needed, and is often wrong."""
    if not isinstance(data, str) or not data:
        return SentPicture(where, problem="it holds no data; send the picture itself, in base64 or as a data URL")
    return SentPicture(where, data.partition(",")[2] if data[:5].lower() == "data:" else data)


def sent_as_url(url: Any, where: str) -> SentPicture:
    if isinstance(url, str) and url[:5].lower() != "data:" and not url.startswith(_BASE64_BEGINNINGS):
        return SentPicture(where, problem=NOT_INLINE)
    return sent_in_base64(url, where)


def _decoded(text: str) -> bytes:
    digits = "".join(text.split()).rstrip("=")  # the `base64` command breaks lines, and some encoders do not pad
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise PictureError("its data is not valid base64") from None


def pictures_in(message: Any) -> list[SentPicture]:
    content = at(message, "content")
    parts = content if isinstance(content, list) else []
    return [part["image"] for part in parts if isinstance(at(part, "image"), SentPicture)]


class Gallery:
    """Keeps the pictures that were prepared last, so that a history's are not decoded again at each turn."""

    def __init__(self, most_shown: int) -> None:
        self.most_shown = most_shown
        self._prepared: collections.OrderedDict[tuple[str, str], Picture | str] = collections.OrderedDict()
        self._lock = threading.Lock()

    def shown(self, messages: Any, template: ChatTemplate, scope: str) -> Any:
        """The messages with a `Picture` or a note for each `SentPicture`. What is malformed stays, for later checks."""
        roles = [str(at(message, "role")) for message in messages] if isinstance(messages, list) else []
        found = {index: pictures_in(messages[index]) for index, role in enumerate(roles) if role in _SENDERS}
        if not any(found.values()):
            return messages
        # A last message of the assistant's is one that the reply continues.
        last_reply = max((index for index, role in enumerate(roles[:-1]) if role == "assistant"), default=-1)
        question = max((index for index in found if index > last_reply and roles[index] == "user"), default=-1)
        can_see = template.picture_limits is not None  # or dropping would only reword old notes, and so end reuse
        if can_see and (count := len(found.get(question, ()))) > self.most_shown:
            refusal = f"the newest message has {count} pictures, and the server's --max-images is {self.most_shown}"
            raise ApiError(400, refusal, param=found[question][0].where, code="invalid_image")
        answered = sum(len(some) for index, some in found.items() if index < last_reply)
        to_drop = self._count_to_drop(sum(map(len, found.values())), answered) if can_see else 0

        def resolved(part: Any, index: int) -> Any:
            nonlocal to_drop
            if not isinstance(sent := at(part, "image"), SentPicture):
                return part
            outcome: Picture | str
            if to_drop and index != question:
                outcome, to_drop = "only the newest pictures are kept", to_drop - 1
            else:
                outcome = self._prepare(sent, template, scope)
            if isinstance(outcome, Picture):
                return {"type": "image", "image": outcome}
            if index == question:
                raise ApiError(400, f"{sent.where} cannot be used: {outcome}", param=sent.where, code="invalid_image")
            note = f"({_SENDERS[roles[index]]} a picture here, which cannot be shown: {outcome}.)"
            return {"type": "text", "text": note}

        return [
            message | {"content": [resolved(part, index) for part in message["content"]]}
            if found.get(index)
            else message
            for index, message in enumerate(messages)
        ]

    def _count_to_drop(self, count: int, answered: int) -> int:
        """In batches, as nothing after a dropped picture can be reused. A batch spares those the model has not seen."""
        excess, batch = max(count - self.most_shown, 0), max(self.most_shown // 2, 1)
        return min(math.ceil(excess / batch) * batch, max(excess, answered))

    def _prepare(self, sent: SentPicture, template: ChatTemplate, scope: str) -> Picture | str:
        """The picture, or why it cannot be used."""
        if template.picture_limits is None:
            return _NO_ENCODER
        if sent.problem:
            return sent.problem
        key = scope, sent.digest  # a quick answer would tell another scope who has sent what
        with self._lock:
            if key in self._prepared:
                self._prepared.move_to_end(key)
                return self._prepared[key]
        outcome: Picture | str
        with _DECODING:
            stop_if_abandoned()
            try:
                outcome = template.picture(_decoded(sent.base64))
            except PictureError as error:
                outcome = str(error)
        with self._lock:
            self._prepared[key] = outcome
            if len(self._prepared) > _CONVERSATIONS_KEPT * self.most_shown:
                self._prepared.popitem(last=False)
        return outcome
