"""A request to Anthropic's /v1/messages, as a `TurnRequest`."""

import json
import re
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from strata_jax.server.errors import ApiError
from strata_jax.server.history import History, function_tool, stand_in_for
from strata_jax.server.pictures import NOT_INLINE, SentPicture, sent_in_base64
from strata_jax.server.replies import Json, Served
from strata_jax.server.requests import Effort, SamplingRequest, StrictObject, typed
from strata_jax.server.turn_requests import TurnRequest
from strata_jax.text.messages import MessageContent, check_count, joined_content
from strata_jax.text.schemas import at
from strata_jax.text.tool_calls import to_json

# Claude Code's first system block. It is meant for Anthropic's accounts, and as it varies it would defeat reuse.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SESSION_SUFFIX = re.compile(r"_session_[0-9A-Za-z-]*\Z")


class _Block(StrictObject):
    WITHOUT_EFFECT = frozenset({"cache_control", "caller", "citations", "parsed_output", "signature"})


class Text(_Block):
    text: str


class Image(_Block):
    model_config = ConfigDict(extra="ignore")  # a fault in a picture must not end a session

    source: Any = None

    def content(self, where: str) -> MessageContent:
        if at(self.source, "type") in ("url", "file"):
            return [SentPicture(where, problem=NOT_INLINE).part]
        return [sent_in_base64(at(self.source, "data"), where).part]


class Thinking(_Block):
    thinking: str


class ToolUse(_Block):
    id: str
    name: str
    input: Json


class ToolResult(_Block):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class ToolReference(_Block):
    tool_name: str


class Tool(StrictObject):
    WITHOUT_EFFECT = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})
    NEUTRAL: ClassVar[Json] = {"allowed_callers": ["direct"]}

    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = []
    strict: bool = False


class Message(StrictObject):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class ToolChoice(StrictObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(StrictObject):
    WITHOUT_EFFECT = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(StrictObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(StrictObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextManagement(StrictObject):
    edits: list[Json] = []


class MessagesRequest(SamplingRequest):
    WITHOUT_EFFECT = frozenset({"cache_control", "diagnostics", "inference_geo", "service_tier", "speed"})
    NEUTRAL: ClassVar[Json] = {"mcp_servers": []}
    SPELLINGS: ClassVar[dict[str, str]] = {"stop_sequences": "stop"}

    messages: list[Message]
    system: str | list[Any] = ""
    max_tokens: int | None = Field(None, ge=0)
    tools: list[Any] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement = ContextManagement()
    metadata: Json = {}

    def named_users(self) -> set[str]:
        """Without the session, which Claude Code adds as a suffix or as a field of JSON, so that sessions share."""
        user = str(self.metadata.get("user_id") or "")
        try:
            fields = json.loads(user)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            return {_SESSION_SUFFIX.sub("", user)}
        return {json.dumps({key: fields[key] for key in sorted(fields) if not key.endswith("session_id")})}


def _blocks[T: StrictObject](content: str | list[Any], kinds: dict[str, type[T]], where: str) -> list[T]:
    listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [typed(block, kinds, f"{where}.{index}") for index, block in enumerate(listed)]


def _texts(content: str | list[Any], where: str) -> list[str]:
    return [block.text for block in _blocks(content, {"text": Text}, where)]


def _part_of_result(part: Any, where: str) -> MessageContent:
    if at(part, "type") == "document":
        return stand_in_for("a document")
    kinds: dict[str, type[Text | Image | ToolReference]] = {
        "text": Text,
        "image": Image,
        "tool_reference": ToolReference,
    }
    block = typed(part, kinds, where)
    if isinstance(block, Image):
        return block.content(where)
    # The prompt has every tool's definition, also that of one whose loading is deferred.
    return block.text if isinstance(block, Text) else f"The tool {block.tool_name} can now be called."


def _result(content: str | list[Any], where: str) -> MessageContent:
    if isinstance(content, str):
        return content
    return joined_content((_part_of_result(part, f"{where}.{index}") for index, part in enumerate(content)), "\n\n")


def _add_user_message(history: History, content: str | list[Any], where: str) -> None:
    said: list[MessageContent] = []
    kinds: dict[str, type[_Block]] = {"text": Text, "image": Image, "tool_result": ToolResult}
    for index, block in enumerate(_blocks(content, kinds, where)):
        if isinstance(block, ToolResult):
            result = _result(block.content, f"{where}.{index}.content")
            history.add_result(block.tool_use_id, joined_content(["Error: ", result]) if block.is_error else result)
        elif isinstance(block, Text):
            said.append(block.text)
        elif isinstance(block, Image):
            said.append(block.content(f"{where}.{index}"))
    if said:
        history.add_user(joined_content(said, "\n\n"))


def _add_assistant_message(history: History, content: str | list[Any], where: str) -> None:
    kinds: dict[str, type[_Block]] = {"text": Text, "thinking": Thinking, "tool_use": ToolUse}
    for block in _blocks(content, kinds, where):
        if isinstance(block, Text):
            history.add_answer(block.text)
        elif isinstance(block, Thinking):
            history.add_reasoning(block.thinking)
        elif isinstance(block, ToolUse):
            history.add_call(block.id, block.name, block.input)


def _messages(request: MessagesRequest) -> list[Json]:
    check_count(len(request.messages), "messages")
    history = History()
    for text in _texts(request.system, "system"):
        if not (text.startswith(_BILLING_HEADER) and "\n" not in text.strip()):
            history.add_system(text)
    for index, message in enumerate(request.messages):
        where = f"messages.{index}.content"
        if message.role == "system":
            history.add_system("\n\n".join(_texts(message.content, where)))
        elif message.role == "user":
            _add_user_message(history, message.content, where)
        else:
            _add_assistant_message(history, message.content, where)
    return history.messages


def _tool(given: Any, where: str) -> Json:
    tool = typed(given, {"custom": Tool}, where, default="custom")
    examples = "".join(f"\nExample input: {to_json(example)}" for example in tool.input_examples)
    return function_tool(tool.name, tool.description + examples, tool.input_schema, strict=tool.strict)


def _check(request: MessagesRequest) -> None:
    if (request.tool_choice.type == "tool") != (request.tool_choice.name is not None):
        raise ApiError(400, "tool_choice: a name and the type tool go together", param="tool_choice")
    for edit in request.context_management.edits:
        if not str(edit.get("type")).startswith("clear_thinking") or edit.get("keep") not in ("all", {"type": "all"}):
            message = f"context_management: the edit {edit.get('type')!r:.60} is not supported"
            raise ApiError(400, message, param="context_management")


def turn_request(request: MessagesRequest, served: Served) -> TurnRequest:
    _check(request)
    messages, choice = _messages(request), request.tool_choice
    if request.thinking is None:  # off in this protocol, unless the operator has chosen
        thinking = bool(served.template_variables.get("enable_thinking"))
    else:
        thinking = request.thinking.type != "disabled"
    output_format = request.output_config.format or request.output_format
    return TurnRequest(
        messages=messages,
        tools=[_tool(tool, f"tools.{index}") for index, tool in enumerate(request.tools)],
        tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
        tool_name=choice.name,
        parallel_calls=not choice.disable_parallel_tool_use,
        json_schema=output_format.schema_ if output_format else None,
        thinking=thinking,
        effort=request.output_config.effort,
        reasoning_budget=request.thinking.budget_tokens if request.thinking else None,
        continues=True,
        options=request.sampling() | {"max_new_tokens": request.max_tokens},
    )
