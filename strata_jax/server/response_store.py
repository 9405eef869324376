"""The conversations that `previous_response_id` can continue. They are in memory, and the least recently used go."""

import collections
import json
import threading

from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json

MAX_RESPONSES, MAX_BYTES = 256, 64 << 20


class ResponseStore:
    def __init__(self) -> None:
        self._conversations: collections.OrderedDict[str, str] = collections.OrderedDict()  # as JSON, in ASCII
        self._lock = threading.Lock()

    def put(self, id: str, messages: list[Json]) -> None:
        text = json.dumps(messages)
        with self._lock:
            self._conversations[id] = text
            while len(self._conversations) > MAX_RESPONSES or sum(map(len, self._conversations.values())) > MAX_BYTES:
                self._conversations.popitem(last=False)

    def get(self, id: str) -> list[Json]:
        with self._lock:
            if id not in self._conversations:
                message = f"the response {id!r:.60} is not stored, or no longer; send the whole conversation as input"
                raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
            self._conversations.move_to_end(id)
            return json.loads(self._conversations[id])
