"""Checks OpenAI-shaped messages and gives them the shape that chat templates expect."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from strata_jax.errors import StrataError
from strata_jax.text.interruption import stop_if_abandoned

type Message = dict[str, Any]
type Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": ...}
type MessageContent = str | list[Part]  # once normalised, a list only if it holds a picture

MAX_MESSAGES = 20_000
NO_RESULT = "(This call has no result.)"

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Numbered(NamedTuple):
    number: int  # the message's index in the request
    message: Message


def check_count(count: int, what: str) -> None:
    if count > MAX_MESSAGES:
        raise StrataError(f"there are {count:,} {what}, and the limit is {MAX_MESSAGES:,}")


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[Numbered]:
    """System messages at the start become one, as most templates take only one. Results follow their calls' order."""
    if not isinstance(messages, list | tuple) or not messages:
        raise StrataError("messages must be a list with at least one message")
    check_count(len(messages), "messages")
    numbered = [Numbered(index, _message(given, f"messages[{index}]")) for index, given in enumerate(messages)]
    if leading := list(itertools.takewhile(lambda each: each.message["role"] == "system", numbered)):
        numbered[: len(leading)] = [_joined(leading)]
    return _in_order_of_calls(numbered)


def joined_content(contents: Iterable[MessageContent], separator: str = "") -> MessageContent:
    """Neighbouring texts become one, with `separator` between them. So no token's spelling is split between two."""
    pieces: list[Any] = []  # texts, and the parts that are pictures
    for content in contents:
        pieces += [content] if isinstance(content, str) else [part.get("text", part) for part in content]
    if all(isinstance(piece, str) for piece in pieces):
        return separator.join(pieces)
    parts: list[Part] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        parts += [{"type": "text", "text": separator.join(alike)}] if is_text else alike
    return parts


def text_of(content: MessageContent) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _joined(several: Sequence[Numbered]) -> Numbered:
    content = joined_content((each.message["content"] for each in several), "\n\n")
    return Numbered(several[0].number, several[0].message | {"content": content})


class _Call(NamedTuple):
    id: str | None
    results: list[Numbered]


def _id_in(item: Mapping[str, Any], key: str) -> str | None:
    return item[key] if isinstance(item.get(key), str) and item[key] else None


def _in_order_of_calls(numbered: Sequence[Numbered]) -> list[Numbered]:
    """Most templates show no ids, so the model pairs results with calls by position alone."""
    turns: list[tuple[Numbered, list[_Call]]] = []
    unanswered: dict[str | None, list[_Call]] = {}  # by id, the first last; some clients give every call one id
    for each in numbered:
        message = each.message
        if message["role"] == "tool" and (waiting := unanswered.get(_id_in(message, "tool_call_id"))):
            call = waiting.pop() if len(waiting) > 1 else waiting[0]
            call.results.append(each)
            continue
        calls = [_Call(_id_in(call, "id"), []) for call in message.get("tool_calls", ())]
        turns.append((each, calls))
        unanswered |= {call.id: [] for call in calls if call.id}
        for call in reversed(calls):
            if call.id:
                unanswered[call.id].append(call)

    ordered = []
    for turn, calls in turns:
        ordered.append(turn)
        answered = max((count for count, call in enumerate(calls, 1) if call.results), default=0)
        for call in calls[:answered]:
            stand_in = Numbered(turn.number, {"role": "tool", "tool_call_id": call.id, "content": NO_RESULT})
            ordered.append(_joined(call.results) if call.results else stand_in)
    return ordered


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
    stop_if_abandoned()
    if not isinstance(given, Mapping):
        raise StrataError(f"{where} must be an object with a role and content")
    role = given.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise StrataError(f"{where} has the role {role!r:.60}; it must be one of {', '.join(_ROLES)}")
    if "content" not in given and role != "assistant":
        raise StrataError(f"{where} has no content")
    # Clients send null for what they do not use, and templates test whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    message.update(role=_ROLES[role], content=_content(given.get("content"), f"{where}.content"))
    if "reasoning" in message:  # vLLM's spelling
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if "refusal" in message:
        refusal = _content(message.pop("refusal"), f"{where}.refusal")
        if not isinstance(refusal, str):
            raise StrataError(f"{where}.refusal must be text")
        message["content"] = joined_content([message["content"], refusal])
    if not isinstance(message["content"], str) and role not in ("user", "tool"):
        raise StrataError(f"{where} holds a picture, which only a user's message or a tool's result can")
    if "audio" in message:
        raise StrataError(f"{where}.audio is not supported; only text and pictures are")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise StrataError(f"{where}.reasoning_content must be a string")
    if "function_call" in message:
        raise StrataError(f"{where}.function_call is not supported; use tool_calls")
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise StrataError(f"{where}.tool_calls must be a list, in an assistant's message")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return message


def _content(content: object, where: str) -> MessageContent:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise StrataError(f"{where} must be a string or a list of parts")
    return joined_content(_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part(part: Any, where: str) -> MessageContent:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "image":
        if part.get("image") is None:
            raise StrataError(f"{where}.image must be a PIL image, a path or a file's bytes")
        return [{"type": "image", "image": part["image"]}]
    if kind != "text":
        raise StrataError(f"{where} has the type {kind!r:.60}; only text and image parts are supported")
    if not isinstance(part.get("text"), str):
        raise StrataError(f"{where}.text must be a string")
    return str(part["text"])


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
