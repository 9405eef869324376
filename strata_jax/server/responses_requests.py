"""A request to OpenAI's /v1/responses, as a `TurnRequest`."""

import json
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Field

from strata_jax.server.custom_tools import CustomTool, as_arguments
from strata_jax.server.errors import ApiError
from strata_jax.server.history import History, function_tool, stand_in_for
from strata_jax.server.pictures import NOT_INLINE, SentPicture, sent_as_url
from strata_jax.server.replies import Json
from strata_jax.server.requests import (
    OPENAI_WITHOUT_EFFECT,
    Effort,
    Length,
    OpenAISamplingRequest,
    StrictObject,
    ToolChoice,
    typed,
)
from strata_jax.server.turn_requests import TurnRequest
from strata_jax.text.messages import MessageContent, check_count, joined_content
from strata_jax.text.schemas import at

_MAX_REFERRED_CHARACTERS = 64 << 20  # or a small request could name one large item many times


class FunctionName(NamedTuple):
    name: str
    namespace: str | None

    @property
    def flat(self) -> str:
        """As the model sees it; templates have no namespaces."""
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class Offered(NamedTuple):
    name: FunctionName
    function: Json  # as the template takes it
    is_custom: bool


class _Item(StrictObject):
    WITHOUT_EFFECT = frozenset(
        {"annotations", "id", "logprobs", "parsed", "parsed_arguments", "phase", "prompt_cache_breakpoint", "status"}
    )


class TextPart(_Item):
    text: str


class ImagePart(_Item):
    model_config = ConfigDict(extra="ignore")  # a fault in a picture must not end a session

    image_url: Any = None
    file_id: Any = None


class Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any]


class Reasoning(_Item):
    summary: list[Any] = []
    content: list[Any] = []
    encrypted_content: str = ""


class FunctionCall(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class FunctionOutput(_Item):
    WITHOUT_EFFECT = _Item.WITHOUT_EFFECT | {"name", "namespace"}

    call_id: str
    output: str | list[Any]


class Function(StrictObject):
    WITHOUT_EFFECT = frozenset({"defer_loading"})

    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Namespace(StrictObject):
    name: str
    description: str = ""
    tools: list[Any]


class NamedChoice(StrictObject):
    name: str
    namespace: str | None = None


class ReasoningConfig(StrictObject):
    WITHOUT_EFFECT = frozenset({"summary", "generate_summary"})
    NEUTRAL: ClassVar[Json] = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None


class TextFormat(StrictObject):
    WITHOUT_EFFECT = frozenset({"name", "description", "strict"})

    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(default=None, alias="schema")


class TextConfig(StrictObject):
    NEUTRAL: ClassVar[Json] = {"verbosity": "medium"}

    format: TextFormat = TextFormat(type="text")


class ResponsesRequest(OpenAISamplingRequest):
    # max_tool_calls counts only hosted tools. With truncation, a prompt past the context is still refused.
    WITHOUT_EFFECT = OPENAI_WITHOUT_EFFECT | {"client_metadata", "max_tool_calls", "stream_options", "truncation"}
    NEUTRAL: ClassVar[Json] = {"background": False, "context_management": [], "top_logprobs": 0}

    input: str | list[Any] = []
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Length = None
    tools: list[Any] = []
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    reasoning_budget: Length = None
    text: TextConfig = TextConfig()
    include: list[str] = []


_ITEMS: dict[str, type[_Item]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": FunctionOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": FunctionOutput,
}
_PARTS = dict.fromkeys(["input_text", "output_text", "reasoning_text", "summary_text", "text"], TextPart)


def _text(content: str | list[Any], where: str) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(typed(part, _PARTS, f"{where}.{index}").text for index, part in enumerate(content))


def _text_and_pictures(content: str | list[Any], where: str) -> MessageContent:
    kinds: dict[str, type[TextPart | ImagePart]] = {**_PARTS, "input_image": ImagePart}

    def read(given: Any, where: str) -> MessageContent:
        part = typed(given, kinds, where)
        if isinstance(part, TextPart):
            return part.text
        return [(SentPicture(where, problem=NOT_INLINE) if part.file_id else sent_as_url(part.image_url, where)).part]

    if isinstance(content, str):
        return content
    return joined_content((read(part, f"{where}.{index}") for index, part in enumerate(content)), "\n\n")


def _result(output: str | list[Any], where: str) -> MessageContent:
    def shown(part: Any) -> Any:
        return {"type": "text", "text": stand_in_for("a file")} if at(part, "type") == "input_file" else part

    return _text_and_pictures(output if isinstance(output, str) else list(map(shown, output)), where)


def _is_reference(item: Any) -> bool:
    return isinstance(at(item, "id"), str) and (
        item.get("type") == "item_reference" or not any(item.get(key) for key in item.keys() - {"id"})
    )


def input_items(request: ResponsesRequest, stored_text: Callable[[str], str]) -> list[Any]:
    """With the stored item in place of each reference."""
    if isinstance(request.input, str):
        return [{"role": "user", "content": request.input}]
    check_count(len(request.input), "items")
    texts = {index: stored_text(item["id"]) for index, item in enumerate(request.input) if _is_reference(item)}
    if sum(map(len, texts.values())) > _MAX_REFERRED_CHARACTERS:
        raise ApiError(400, f"the items referred to have over {_MAX_REFERRED_CHARACTERS:,} characters", param="input")
    return [json.loads(texts[index]) if index in texts else item for index, item in enumerate(request.input)]


def add_items(history: History, items: list[Any]) -> None:
    for index, given in enumerate(items):
        where = f"input.{index}"
        match item := typed(given, _ITEMS, where, default="message"):
            case Message(role="user"):
                history.add_user(_text_and_pictures(item.content, f"{where}.content"))
            case Message():
                add = history.add_answer if item.role == "assistant" else history.add_system
                add(_text(item.content, f"{where}.content"))
            case Reasoning():
                text = _text(item.content, f"{where}.content") or _text(item.summary, f"{where}.summary")
                if item.encrypted_content and not text:
                    raise ApiError(400, f"{where}.encrypted_content is from another server, and cannot be read here")
                history.add_reasoning(text)
            case FunctionCall():
                history.add_call(item.call_id, FunctionName(item.name, item.namespace).flat, item.arguments)
            case CustomCall():
                history.add_call(item.call_id, FunctionName(item.name, item.namespace).flat, as_arguments(item.input))
            case FunctionOutput():
                history.add_result(item.call_id, _result(item.output, f"{where}.output"))


def offered_tools(request: ResponsesRequest) -> dict[str, Offered]:
    """By the name that the model sees."""
    offered = {}

    def add(tool: Function | CustomTool, namespace: str | None = None, preface: str = "") -> None:
        name, description = FunctionName(tool.name, namespace), f"{preface}\n\n{tool.description}".strip()
        if isinstance(tool, CustomTool):
            function = tool.as_function(name.flat, description)
        else:
            function = function_tool(name.flat, description, tool.parameters, strict=tool.strict)
        offered[name.flat] = Offered(name, function, is_custom=isinstance(tool, CustomTool))

    callable_kinds: dict[str, type[Function | CustomTool]] = {"function": Function, "custom": CustomTool}
    kinds: dict[str, type[Function | CustomTool | Namespace]] = {**callable_kinds, "namespace": Namespace}
    for index, given in enumerate(request.tools):
        tool = typed(given, kinds, f"tools.{index}")
        if not isinstance(tool, Namespace):
            add(tool)
            continue
        for number, member in enumerate(tool.tools):
            function = typed(member, callable_kinds, f"tools.{index}.tools.{number}")
            add(function, tool.name, preface="" if number else tool.description)
    return offered


def turn_request(request: ResponsesRequest, messages: list[Json], tools: list[Json]) -> TurnRequest:
    if "message.output_text.logprobs" in request.include:
        raise ApiError(400, "include: message.output_text.logprobs is not supported; chat has them", param="include")
    wanted, choice = request.text.format, request.tool_choice
    if (wanted.type == "json_schema") != (wanted.schema_ is not None):
        raise ApiError(400, "schema and the type json_schema go together", param="text.format")
    named = (
        typed(choice, {"function": NamedChoice, "custom": NamedChoice}, "tool_choice")
        if isinstance(choice, dict)
        else None
    )
    instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
    return TurnRequest(
        messages=instructions + messages,
        tools=tools,
        tool_choice="required" if isinstance(choice, dict) else choice,
        tool_name=FunctionName(named.name, named.namespace).flat if named else None,
        parallel_calls=request.parallel_tool_calls,
        json_schema={"type": "object"} if wanted.type == "json_object" else wanted.schema_,
        effort=request.reasoning.effort,
        reasoning_budget=request.reasoning_budget,
        options=request.sampling() | {"max_new_tokens": request.max_output_tokens},
    )
