"""What every endpoint that generates has in common: the server's defaults, and the shape of a reply."""

import abc
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from strata_jax import Engine
from strata_jax.options import GenerateOptions
from strata_jax.server.errors import ApiError, ContextExceeded
from strata_jax.server.meter import Meter
from strata_jax.server.pictures import Gallery
from strata_jax.server.requests import SamplingRequest
from strata_jax.server.tickets import Submit, Ticket
from strata_jax.text.tokenizer import TooManyTokens

type Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def finite(logprob: float) -> float:
    return max(float(logprob), _LOWEST_LOGPROB)


@dataclass(frozen=True)
class Served:
    """The engine, and what a request gets where it says nothing."""

    engine: Engine
    name: str
    sampling: Json
    template_variables: Json
    most_choices: int
    gallery: Gallery
    owner: str = ""  # of the request: stands for its API key

    @property
    def sees(self) -> bool:
        return self.engine.template.picture_limits is not None

    def scope(self, request: SamplingRequest) -> str:
        """Only requests that agree in all this reuse each other's tokens, which would confirm a guess at a prompt."""
        return json.dumps([self.owner, sorted(request.named_users() - {""}), request.cache_salt])

    def settings(self, given: Json, count: int, default_length: int) -> list[Json]:
        """The engine's options for `count` replies, with consecutive seeds."""
        settings = {"max_new_tokens": default_length, "seed": secrets.randbits(63)} | self.sampling
        settings |= {name: value for name, value in given.items() if value is not None}
        GenerateOptions.of(**settings)  # now, as a reply that begins with a score is submitted late
        return [settings | {"seed": (settings["seed"] + number) % 2**64} for number in range(count)]

    def check_length(self, tokens: int) -> None:
        if tokens > (context := self.engine.plan.max_context):
            raise ContextExceeded(tokens, context)

    @contextlib.contextmanager
    def refusing_huge_texts(self) -> Iterator[int]:
        """Gives the context's length, for `Tokenizer.refuse_if_far_past`."""
        context = self.engine.plan.max_context
        try:
            yield context
        except TooManyTokens as error:
            raise ContextExceeded(error.estimate, context) from None

    def check_choices(self, count: int) -> None:
        if count > self.most_choices:
            message = f"the request asks for {count} choices; the slots and the queue hold {self.most_choices}"
            raise ApiError(400, message, param="n")


class Reply(abc.ABC):
    """A request's answer in one protocol. `events` always runs; for a client that does not stream, `whole` follows."""

    NAMED_EVENTS: ClassVar[bool] = True  # each event has a name, and no [DONE] ends the stream

    def __init__(self, request: SamplingRequest, *, places: int, first_work: list[Submit]) -> None:
        self.stream, self.places, self.meter = request.stream, places, Meter()
        self.reports_progress, self.times_tokens = request.return_progress, request.timings_per_token
        self.first_work = first_work  # submitted before a stream begins, so that a refusal can have its status

    @abc.abstractmethod
    def events(self, ticket: Ticket) -> AsyncIterator[Json]: ...

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def idle_event(self) -> Json:
        """One that adds nothing to the reply."""

    @abc.abstractmethod
    def error_event(self, error: ApiError) -> Json: ...
