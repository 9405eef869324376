"""Checks OpenAI-shaped messages and gives them the shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from strata_jax.errors import StrataError

type Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> dict[int, Message]:
    """The messages by their index in the request.

    System messages at the start become one, a blank line between them, because most templates take only one.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise StrataError("messages must be a list with at least one message")
    result: dict[int, Message] = {}
    for index, given in enumerate(messages):
        message = _message(given, f"messages[{index}]")
        if len(result) == 1 and result[0]["role"] == message["role"] == "system":
            result[0]["content"] += "\n\n" + message["content"]
        else:
            result[index] = message
    return result


def check_tools(tools: object) -> None:
    if not isinstance(tools, list | tuple):
        raise StrataError("tools must be a list")
    for index, tool in enumerate(tools):
        function_of(tool, f"tools[{index}]")


def function_of(item: object, where: str) -> Mapping[str, Any]:
    """The named function in a tool or a tool call, with or without OpenAI's wrapper."""
    function = item.get("function", item) if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise StrataError(f"{where} must be a function with a name")
    return function


def _message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise StrataError(f"{where} must be an object with a role and content")
    role = given.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise StrataError(f"{where} has the role {role!r:.60}; it must be one of {', '.join(_ROLES)}")
    if "content" not in given and role != "assistant":
        raise StrataError(f"{where} has no content")
    # Clients send null for what they do not use, and templates test whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    message.update(role=_ROLES[role], content=_text(given.get("content"), f"{where}.content"))
    if "reasoning" in message:  # vLLM's spelling
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if "refusal" in message:
        message["content"] += _text(message.pop("refusal"), f"{where}.refusal")
    if "audio" in message:
        raise StrataError(f"{where}.audio is not supported; only text is")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise StrataError(f"{where}.reasoning_content must be a string")
    if "function_call" in message:
        raise StrataError(f"{where}.function_call is not supported; use tool_calls")
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise StrataError(f"{where}.tool_calls must be a list, in an assistant's message")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return message


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise StrataError(f"{where} must be a string or a list of text parts")
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text":
            raise StrataError(f"{where}[{index}] has the type {kind!r:.60}; only text parts are supported")
        if not isinstance(part.get("text"), str):
            raise StrataError(f"{where}[{index}].text must be a string")
    return "".join(part["text"] for part in content)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = function_of(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, Mapping):
            # A call that was cut off stays in a client's history for good. Templates take only a mapping.
            arguments = {"arguments": function["arguments"]}
    if not isinstance(arguments, Mapping):
        raise StrataError(f"the arguments of {where} must be a JSON object, or its text")
    wrapper = call if "function" in call else {}
    return {"type": "function", **wrapper, "function": {**function, "arguments": arguments}}
