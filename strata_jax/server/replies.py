"""What the two endpoints share: a reply's choices, made into requests to the engine, and the JSON around them."""

import abc
import functools
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from strata_jax import Engine, Result, Score, Token
from strata_jax.options import GenerateOptions
from strata_jax.server.errors import ApiError
from strata_jax.server.requests import Request
from strata_jax.server.tickets import Submit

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

    def generations(self, request: Request, prompts: Sequence[list[int]], limit: int, **options: Any) -> list[Submit]:
        """`n` for each prompt, with consecutive seeds. `limit` is the endpoint's own default length."""
        context, longest = self.engine.plan.max_context, max(map(len, prompts))
        if longest > context:
            message = f"the prompt has {longest} tokens, past this server's maximum context length of {context}"
            raise ApiError(400, message, code="context_length_exceeded")
        settings = {"max_new_tokens": limit, "seed": secrets.randbits(63)} | self.sampling | request.sampling()
        settings |= {name: value for name, value in options.items() if value is not None}
        seeds = [(settings["seed"] + number) % 2**64 for number in range(request.n)]
        GenerateOptions.of(**settings)  # now, as a reply that begins with a score is submitted late
        submit: Submit = self.engine.submit
        return [functools.partial(submit, ids, **settings | {"seed": seed}) for ids in prompts for seed in seeds]

    def check_choices(self, count: int) -> None:
        if count > self.most_choices:
            message = f"the request asks for {count} choices; the slots and the queue hold {self.most_choices}"
            raise ApiError(400, message, param="n")


class Choice(abc.ABC):
    """One reply's tokens in an endpoint's format. `opening`, `push` and `closing` each give a part for a stream."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, generation: Submit) -> None:
        self.generation = generation
        self.scoring: Submit | None = None  # to be run first
        self.score: Score | None = None  # its result, before `opening`
        self.result = Result()  # the generation's, before `closing`
        self.generated = 0
        self.finish_reason: str | None = None
        self.satisfied = False  # it wants no more tokens, though the engine would go on

    @abc.abstractmethod
    def opening(self) -> Json | None: ...

    @abc.abstractmethod
    def push(self, token: Token) -> Json | None: ...

    @abc.abstractmethod
    def closing(self) -> Json:
        """Also sets `finish_reason`."""

    @abc.abstractmethod
    def whole(self) -> Json: ...


@dataclass
class Reply:
    model: str
    request: Request
    choices: Sequence[Choice]
    nonce: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        id = f"{self.choices[0].ID_PREFIX}-{self.nonce}"
        return {"id": id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _usage(self) -> Json:
        results = [choice.result for choice in self.choices[:: self.request.n]]  # a prompt counts once
        prompt, generated = sum(each.prompt_tokens for each in results), sum(each.generated for each in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused_tokens for each in results)},
        }

    def _numbered(self, index: int, part: Json) -> Json:
        return {"index": index, **part, "finish_reason": self.choices[index].finish_reason}

    def chunk(self, index: int, part: Json) -> Json:
        return self._envelope(self.choices[0].CHUNK_OBJECT, [self._numbered(index, part)])

    def usage_chunk(self) -> Json:
        return self._envelope(self.choices[0].CHUNK_OBJECT, []) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._numbered(index, choice.whole()) for index, choice in enumerate(self.choices)]
        return self._envelope(self.choices[0].WHOLE_OBJECT, choices) | {"usage": self._usage()}
