"""The JSON around the choices of OpenAI's chat and text completions."""

import secrets
import time
from typing import ClassVar

from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json, Reply
from strata_jax.server.requests import OpenAIRequest
from strata_jax.server.tickets import Submit


class ChoicesReply(Reply):
    NAMED_EVENTS = False
    ID_PREFIX: ClassVar[str]

    def __init__(self, model: str, request: OpenAIRequest, places: int, first_work: list[Submit]) -> None:
        super().__init__(request, places=places, first_work=first_work)
        self._heading = {"id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return self._heading | {"object": kind, "choices": choices}

    def timed(self, envelope: Json) -> Json:
        return envelope | {"timings": self.meter.timings()}

    def error_event(self, error: ApiError) -> Json:
        return error.as_json()


def usage(*, prompt: int, reused: int, generated: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": reused},
    }
