"""A request to OpenAI's /v1/chat/completions, as a `TurnRequest`."""

from typing import Any, Literal

from pydantic import Field

from strata_jax.server.custom_tools import CustomTool, as_arguments
from strata_jax.server.errors import ApiError
from strata_jax.server.history import stand_in_for
from strata_jax.server.options import RESERVED_VARIABLES
from strata_jax.server.pictures import sent_as_url
from strata_jax.server.replies import Json
from strata_jax.server.requests import Alternatives, Effort, Length, OpenAIRequest, StrictObject, ToolChoice
from strata_jax.server.turn_requests import TurnRequest
from strata_jax.text.messages import function_of
from strata_jax.text.schemas import at

_ATTACHMENTS = {"input_audio": "a recording", "file": "a file"}


class JsonSchema(StrictObject):
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is always enforced
    schema_: Json = Field(alias="schema")


class ResponseFormat(StrictObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Json = Field(default={"type": "object"}, alias="schema")  # llama.cpp's, for json_object


class ChatRequest(OpenAIRequest):
    messages: Any
    tools: list[Any] = []
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Length = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: Length = None
    chat_template_kwargs: Json = {}
    report_drafts: bool = False
    continue_final_message: bool | None = None  # these two are vLLM's
    add_generation_prompt: bool | None = None


def _schema(wanted: ResponseFormat) -> Json | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(400, "json_schema and the type json_schema go together", param="response_format")
    if wanted.type != "json_object" and "schema_" in wanted.model_fields_set:
        raise ApiError(400, "schema and the type json_object go together", param="response_format")
    if wanted.type == "text":
        return None
    return wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_


def _is_custom(item: Any) -> bool:
    return at(item, "type") == "custom"


def custom_names(request: ChatRequest) -> set[str]:
    return {tool["custom"]["name"] for tool in request.tools if _is_custom(tool)}


def _tool(given: Any, where: str) -> Any:
    if not _is_custom(given):
        return given
    tool = CustomTool.of(given.get("custom"), f"{where}.custom")
    return tool.as_function(tool.name, tool.description)


def _old_call(call: Any) -> Any:
    if not _is_custom(call):
        return call
    function = {"name": at(call, "custom", "name"), "arguments": as_arguments(at(call, "custom", "input") or "")}
    return {"id": call.get("id"), "type": "function", "function": function}


def _part(part: Any, where: str, *, in_result: bool) -> Any:
    kind = str(at(part, "type"))
    if kind in ("image_url", "image"):  # the template would take the string in an "image" part for a path
        given = part.get(kind)
        return sent_as_url(given.get("url") if isinstance(given, dict) else given, where).part
    attachment = _ATTACHMENTS.get(kind) if in_result else None
    return {"type": "text", "text": stand_in_for(attachment)} if attachment else part


def _message(message: Any, where: str) -> Any:
    """In the terms that a template has. What is malformed stays, for the template's checks to name."""
    if isinstance(at(message, "content"), list):
        in_result, parts = message.get("role") == "tool", enumerate(message["content"])
        message = message | {"content": [_part(part, f"{where}.content.{n}", in_result=in_result) for n, part in parts]}
    if isinstance(at(message, "tool_calls"), list):
        return message | {"tool_calls": list(map(_old_call, message["tool_calls"]))}
    return message


def _continues(request: ChatRequest, *, is_free: bool) -> bool:
    wanted, new_turn = request.continue_final_message, request.add_generation_prompt
    if (wanted and new_turn) or (new_turn is False and not wanted):
        message = "add_generation_prompt must be false with continue_final_message, and true without it"
        raise ApiError(400, message, param="add_generation_prompt")
    return is_free and not new_turn if wanted is None else wanted


def turn_request(request: ChatRequest) -> TurnRequest:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    if taken := request.chat_template_kwargs.keys() & RESERVED_VARIABLES:
        raise ApiError(400, f"chat_template_kwargs cannot set {min(taken)}", param="chat_template_kwargs")
    choice, schema = request.tool_choice, _schema(request.response_format)
    named = choice.get("custom") if isinstance(choice, dict) and _is_custom(choice) else choice
    length = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    messages = request.messages
    if isinstance(messages, list):
        messages = [_message(message, f"messages.{index}") for index, message in enumerate(messages)]
    return TurnRequest(
        messages=messages,
        tools=[_tool(tool, f"tools.{index}") for index, tool in enumerate(request.tools)],
        tool_choice="required" if isinstance(choice, dict) else choice,
        tool_name=function_of(named, "tool_choice")["name"] if isinstance(choice, dict) else None,
        parallel_calls=request.parallel_tool_calls,
        json_schema=schema,
        gbnf=request.grammar,
        thinking=request.enable_thinking,
        effort=request.reasoning_effort,
        reasoning_budget=request.reasoning_budget,
        template_variables=request.chat_template_kwargs,
        continues=_continues(
            request, is_free=schema is None and request.grammar is None and choice in ("auto", "none")
        ),
        options=request.sampling() | {"max_new_tokens": length, "logprobs": request.top_logprobs},
        count=request.n,
    )
