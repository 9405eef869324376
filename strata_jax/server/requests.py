"""How a request's parameters are read. One that is not known is refused, since it might have changed the answer."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions
from strata_jax.server.errors import ApiError
from strata_jax.text.interruption import stop_if_abandoned

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_SHARED_WITH_THE_ENGINE = (  # with the names and the ranges of GenerateOptions
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "seed",
    "stop",
    "ignore_eos",
)

type Alternatives = Annotated[int, Field(ge=0, le=20)]
type Effort = Annotated[str, Field(min_length=1, max_length=32)]
type Length = Annotated[  # llama.cpp writes "no limit of my own" as -1
    Annotated[int, Field(ge=0)] | None, BeforeValidator(lambda value: None if value == -1 else value)
]
type Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class StrictObject(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    WITHOUT_EFFECT: ClassVar[frozenset[str]] = frozenset()  # on the answer
    NEUTRAL: ClassVar[dict[str, Any]] = {}  # parameters that are not supported, with the value that turns each off
    SPELLINGS: ClassVar[dict[str, str]] = {}  # other servers' names, with ours

    @model_validator(mode="before")
    @classmethod
    def _keep_what_matters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept: dict[str, Any] = {}
        for key, value in given.items():
            if value is None or key in cls.WITHOUT_EFFECT or cls.NEUTRAL.get(key) == value:
                continue
            name = cls.SPELLINGS.get(key) or key
            if kept.setdefault(name, value) != value:
                raise ValueError(f"{name} is given under two names, with different values")
        return kept

    @classmethod
    def of(cls, given: Any, where: str = "") -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # Of a union's branches, the one that came furthest says the most.
            fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            name = ".".join(map(str, [where, *fault["loc"]])).lstrip(".")[:100] or None
            if fault["type"] == "extra_forbidden":
                message = f"the parameter {name} is not supported"
                raise ApiError(400, message, param=name, code="unsupported_parameter") from None
            raise ApiError(400, f"{name or 'the request'}: {fault['msg']:.300}", param=name) from None


def typed[T: StrictObject](given: Any, kinds: dict[str, type[T]], where: str, default: str | None = None) -> T:
    """An object of the class that its `type` names."""
    stop_if_abandoned()
    kind = (given.get("type") or default) if isinstance(given, dict) else None
    if not isinstance(kind, str) or kind not in kinds:
        message = f"{where} has the type {kind!r:.60}, which is not supported; these are: {', '.join(kinds)}"
        raise ApiError(400, message, param=where, code="unsupported_parameter")
    return kinds[kind].of({key: value for key, value in given.items() if key != "type"}, where)


class SamplingRequest(StrictObject):
    """Every protocol takes these, also where its own specification has fewer."""

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_k: Annotated[int, BeforeValidator(lambda value: 0 if value == -1 else value)] | None = None  # vLLM's "all"
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Stops | None = None
    ignore_eos: bool | None = None
    cache_salt: str = ""  # vLLM's
    return_progress: bool = False  # llama.cpp's
    timings_per_token: bool = False  # likewise

    def named_users(self) -> set[str]:
        return set()

    def sampling(self) -> dict[str, Any]:
        """The keywords for the engine that the client gave."""
        given = {name: getattr(self, name) for name in _SHARED_WITH_THE_ENGINE if name in self.model_fields_set}
        for name, value in given.items():
            try:
                GenerateOptions.of(**{name: value})
            except StrataError as error:
                raise ApiError(400, str(error), param=name) from None
        return given


OPENAI_WITHOUT_EFFECT = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
    }
)


class OpenAISamplingRequest(SamplingRequest):
    user: str = ""
    safety_identifier: str = ""

    def named_users(self) -> set[str]:
        return {self.user, self.safety_identifier}


type ToolChoice = Literal["auto", "none", "required"]


class StreamOptions(StrictObject):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding against eavesdroppers, which is never added


def _as_openai_writes_biases(given: Any) -> Any:
    """llama.cpp also takes a list of pairs, and false for a token that must not come."""
    pairs = given.items() if isinstance(given, dict) else given
    try:
        return {str(token): -100 if bias is False else bias for token, bias in pairs}
    except (TypeError, ValueError):
        raise ValueError("must map token ids to numbers") from None


class OpenAIRequest(OpenAISamplingRequest):
    """Of chat and text completions."""

    WITHOUT_EFFECT = OPENAI_WITHOUT_EFFECT | {"store", "id_slot"}
    NEUTRAL: ClassVar[dict[str, Any]] = {
        "best_of": 1,
        "modalities": ["text"],
        "suffix": "",
        "verbosity": "medium",
        # llama.cpp's
        "cache_prompt": True,
        "dry_multiplier": 0,
        "dynatemp_range": 0,
        "grammar": "",
        "mirostat": 0,
        "repeat_last_n": -1,
        "typical_p": 1,
        "xtc_probability": 0,
    }
    SPELLINGS: ClassVar[dict[str, str]] = {
        "n_predict": "max_tokens",
        "n_cmpl": "n",
        "repeat_penalty": "repetition_penalty",
        "thinking_budget_tokens": "reasoning_budget",
    }

    n: int = Field(1, ge=1)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Length = None
    grammar: str | None = None  # in GBNF
    logit_bias: Annotated[dict[str, float], BeforeValidator(_as_openai_writes_biases)] | None = None
