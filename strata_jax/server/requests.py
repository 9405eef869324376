"""The parameters that each endpoint takes. Any other is refused, since it might have changed the answer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions
from strata_jax.server.errors import ApiError

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_WITHOUT_EFFECT = {  # on the answer
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_NEUTRAL = {"best_of": 1, "logit_bias": {}, "modalities": ["text"], "suffix": "", "verbosity": "medium"}  # or refused

type _Alternatives = Annotated[int, Field(ge=0, le=20)]
type _Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding against eavesdroppers, which is never added


class Request(_Object):
    model: str = ""
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=0)
    # The rest have the names and the ranges of GenerateOptions.
    temperature: float | None = None
    top_k: Annotated[int, BeforeValidator(lambda value: 0 if value == -1 else value)] | None = None  # vLLM's "all"
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: _Stops | None = None
    ignore_eos: bool | None = None

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        kept = {key: value for key, value in body.items() if key not in _WITHOUT_EFFECT and _NEUTRAL.get(key) != value}
        try:
            return cls.model_validate(kept)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))[:100] or None
            if first["type"] == "extra_forbidden":
                message = f"the parameter {name} is not supported"
                raise ApiError(400, message, param=name, code="unsupported_parameter") from None
            raise ApiError(400, f"{name or 'the request'}: {first['msg']}", param=name) from None

    def sampling(self) -> dict[str, Any]:
        """The keywords for the engine that the client gave."""
        names = Request.model_fields.keys() & GenerateOptions.__dataclass_fields__ & self.model_fields_set
        given = {name: getattr(self, name) for name in sorted(names)}
        for name, value in given.items():
            try:
                GenerateOptions.of(**{name: value})
            except StrataError as error:
                raise ApiError(400, str(error), param=name) from None
        return given


class CompletionRequest(Request):
    prompt: Any
    echo: bool = False
    logprobs: _Alternatives | None = None


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is always enforced
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(Request):
    messages: Any  # the chat template checks these, and the tools
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
