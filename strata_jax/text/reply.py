"""Splits a reply into reasoning, content and tool calls while it is being written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strata_jax.text.messages import function_of
from strata_jax.text.stream import unfinished_start
from strata_jax.text.tool_calls import ToolCall, parse_call

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


type ReplyPart = Reasoning | Content | ToolCall
type _State = Callable[[], _State | None]


class ReplyParser:
    """A state machine whose result does not depend on how the text is cut into pieces.

    Only the tags and the whitespace that pads them are removed. Without tools, a call is content like any other.
    Each state is a method that takes what it can from `_pending`, and returns the next state or None to wait.
    """

    def __init__(self, *, in_reasoning: bool, tools: Sequence[Mapping[str, Any]] | None) -> None:
        functions = [function_of(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
        self._schemas = {function["name"]: function.get("parameters") for function in functions}
        self._state: _State = self._before_reasoning if in_reasoning else self._start
        self._pending = ""
        self._parts: list[ReplyPart] = []
        self._finished = False

    def push(self, text: str) -> list[ReplyPart]:
        self._pending += text
        while state := self._state():
            self._state = state
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[ReplyPart]:
        """What was held. A call that was cut off comes back as content."""
        self._finished = True
        return self.push("")

    def _start(self) -> _State | None:
        """Some templates leave it to the model to open its reasoning."""
        text = self._pending.lstrip()
        if text.startswith(THINK):
            self._pending = text.removeprefix(THINK)
            return self._before_reasoning
        return None if THINK.startswith(text) and not self._finished else self._content

    def _before_reasoning(self) -> _State | None:
        self._pending = self._pending.lstrip()
        return self._reasoning if self._pending else None

    def _reasoning(self) -> _State | None:
        if not self._emit_until(END_THINK, Reasoning):
            return None
        self._pending = self._pending.lstrip().removeprefix(END_THINK)
        return self._after_reasoning

    def _after_reasoning(self) -> _State | None:
        self._pending = self._pending.lstrip("\n")
        return self._content if self._pending else None

    def _content(self) -> _State | None:
        if self._schemas:
            return self._call if self._emit_until(CALL, Content) else None
        self._emit(len(self._pending), Content)
        return None

    def _call(self) -> _State | None:
        """`_pending` still starts with the opening tag and its padding, in case the call turns out to be text."""
        start, end = self._pending.index(CALL) + len(CALL), self._pending.find(END_CALL)
        if end < 0 and not self._finished:
            return None
        if end >= 0 and (call := parse_call(self._pending[start:end], self._schemas)):
            self._parts.append(call)
            self._pending = self._pending[end + len(END_CALL) :]
            return self._after_call
        self._emit(start, Content)
        return self._content

    def _after_call(self) -> _State | None:
        return self._content if self._pending.strip() else None

    def _emit_until(self, tag: str, kind: type[Reasoning | Content]) -> bool:
        """Emits all that cannot be `tag` or the whitespace before it, and says whether the tag has come."""
        found = tag in self._pending
        if self._finished and not found:
            self._emit(len(self._pending), kind)
        else:
            end = self._pending.index(tag) if found else unfinished_start(self._pending, [tag])
            self._emit(len(self._pending[:end].rstrip()), kind)
        return found

    def _emit(self, length: int, kind: type[Reasoning | Content]) -> None:
        if length:
            self._parts.append(kind(self._pending[:length]))
            self._pending = self._pending[length:]
