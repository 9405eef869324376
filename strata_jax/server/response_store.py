"""Responses that can be fetched, continued or referred to. They are in memory, and the least recently used go.

Each is known only to the API key that made it.
"""

import collections
import functools
import json
import threading
from typing import NamedTuple

from strata_jax.server.errors import ApiError
from strata_jax.server.pictures import SentPicture
from strata_jax.server.replies import Json

MAX_RESPONSES, MAX_ITEMS = 256, 50_000
MAX_BYTES = 64 << 20  # of responses, and again of items
MAX_PICTURES, MAX_PICTURE_BYTES = 1024, 128 << 20


class _Key(NamedTuple):
    owner: str
    id: str


class _Shelf:
    def __init__(self) -> None:
        self._texts: collections.OrderedDict[_Key, str] = collections.OrderedDict()  # JSON in ASCII, or base64
        self._bytes = 0
        self._lock = threading.RLock()

    def put(self, key: _Key, text: str, most: int, most_bytes: int) -> None:
        with self._lock:
            self.remove(key)
            self._texts[key] = text
            self._bytes += len(text)
            while len(self._texts) > most or self._bytes > most_bytes:
                self.remove(next(iter(self._texts)))

    def get(self, key: _Key) -> str | None:
        with self._lock:
            if key in self._texts:
                self._texts.move_to_end(key)
            return self._texts.get(key)

    def remove(self, key: _Key) -> None:
        with self._lock:
            self._bytes -= len(self._texts.pop(key, ""))


class ResponseStore:
    def __init__(self) -> None:
        # Items are kept apart, as a client that refers to them needs those of its whole session.
        self._responses, self._items = _Shelf(), _Shelf()
        self._pictures = _Shelf()  # by content, as each response of a conversation has all its pictures so far

    def put(self, owner: str, response: Json, messages: list[Json]) -> None:
        """`messages` are the conversation up to the response's end."""
        text = json.dumps(
            {"response": response, "messages": messages}, default=functools.partial(self._put_aside, owner)
        )
        self._responses.put(_Key(owner, response["id"]), text, MAX_RESPONSES, MAX_BYTES)
        for item in response["output"]:
            self._items.put(_Key(owner, item["id"]), json.dumps(item), MAX_ITEMS, MAX_BYTES)

    def _put_aside(self, owner: str, picture: SentPicture) -> Json:
        digest = picture.digest
        self._pictures.put(_Key(owner, digest), picture.base64, MAX_PICTURES, MAX_PICTURE_BYTES)
        return {"where": picture.where, "digest": digest, "problem": picture.problem}

    def _taken_back(self, owner: str, aside: Json) -> SentPicture:
        if (base64 := self._pictures.get(_Key(owner, aside["digest"]))) is None:
            return SentPicture(aside["where"], problem=aside["problem"] or "the server no longer stores it")
        return SentPicture(aside["where"], base64, aside["problem"])

    def messages(self, owner: str, id: str) -> list[Json]:
        if (text := self._responses.get(_Key(owner, id))) is None:
            message = f"the previous response is not stored, or no longer: {id!r:.60}; send the whole conversation"
            raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
        messages: list[Json] = json.loads(text)["messages"]
        for content in (message["content"] for message in messages if isinstance(message["content"], list)):
            for part in content:
                if part["type"] == "image":
                    part["image"] = self._taken_back(owner, part["image"])
        return messages

    def response(self, owner: str, id: str) -> Json:
        if (text := self._responses.get(_Key(owner, id))) is None:
            raise ApiError(404, f"the response is not stored, or no longer: {id!r:.60}", code="response_not_found")
        return json.loads(text)["response"]

    def item_text(self, owner: str, id: str) -> str:
        """As JSON."""
        if (text := self._items.get(_Key(owner, id))) is None:
            message = f"the item is not stored, or no longer: {id!r:.60}; send the item itself"
            raise ApiError(404, message, param="input", code="item_not_found")
        return text

    def delete(self, owner: str, id: str) -> Json:
        for item in self.response(owner, id)["output"]:
            self._items.remove(_Key(owner, item["id"]))
        self._responses.remove(_Key(owner, id))
        return {"id": id, "object": "response", "deleted": True}
