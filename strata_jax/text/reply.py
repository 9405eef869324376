"""Splits a reply into reasoning, content and tool calls while it is being written."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata_jax.text.messages import function_of
from strata_jax.text.stream import unfinished_start
from strata_jax.text.tagged_calls import FUNCTION, TaggedCallReader
from strata_jax.text.tool_calls import CALL, END_CALL, CallEnd, CallReader, JsonCallReader, ToolCall

THINK, END_THINK = "<think>", "</think>"

# How a call begins whose opening tag was dropped or cut.
_SLIPPED_OPENINGS = [
    f"{CALL[:cut]}\n{body}" if cut else body for cut in range(len(CALL)) for body in (FUNCTION, '{"name":')
]
_OPENING_TAGS = re.compile(rf"(?:\s*{CALL}){{1,4}}\s*")

# These keep the time linear in the reply's length.
_PIECE = 1024  # characters that the states are given at a time
_LONG_BLANK = 64  # past this, a run of whitespace is gathered, and given to them in one piece
_MOST_REREADINGS = 8  # of bad calls that are longer than a piece


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
    text: str  # a call's pieces join to a JSON object


@dataclass(frozen=True)
class CallAbandoned:
    """The call that had started is cut off or has no plain meaning. Its text follows, as content."""


type ReplyPart = Reasoning | Content | ToolCall
type ReplyEvent = ReplyPart | CallStart | CallArguments | CallAbandoned
type _State = Callable[[], _State | None]


@dataclass
class _OpenCall:
    opening: str  # with the whitespace before it
    tagged: bool  # whether <tool_call> opened it
    reader: CallReader
    in_list: bool = False  # Granite writes its calls as one JSON list
    body: list[str] = field(default_factory=list)
    started: bool = False  # whether its start has been sent
    end: CallEnd | None = None


class EventParser:
    """A state machine whose result does not depend on how the text is cut into pieces.

    Only the tags and the whitespace that pads them are removed. Without tools, a call is content like any other.
    Each state is a method that takes what it can from `_pending`, and returns the next state or None to wait.
    """

    def __init__(self, *, in_reasoning: bool, tools: Sequence[Mapping[str, Any]] | None) -> None:
        functions = [function_of(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
        self._functions = {function["name"]: function for function in functions}
        self._state: _State = self._before_reasoning if in_reasoning else self._start
        self._in_reasoning = in_reasoning
        self._awaits_end_think = False  # as a call ended the reasoning
        self._call: _OpenCall | None = None
        self._unread: collections.deque[str] = collections.deque()
        self._blanks: list[str] = []
        self._blank_length = 0  # of the run that the text so far ends with
        self._pending = ""
        self._events: list[ReplyEvent] = []
        self._ended = False
        self._in_code = False  # between backticks, where the content only shows a call
        self._rereadings = 0

    @property
    def in_reasoning(self) -> bool:
        return self._in_reasoning and self._state in (self._before_reasoning, self._reasoning)

    def push(self, text: str) -> list[ReplyEvent]:
        self._unread.extend(_pieces(text) or [""])
        while self._unread:
            self._read(self._unread.popleft())
        events, self._events = self._events, []
        return events

    def finish(self) -> list[ReplyEvent]:
        self._ended = True
        return self.push("")

    @property
    def _finished(self) -> bool:
        return self._ended and not self._unread

    def _read(self, piece: str) -> None:
        self._blank_length = 0 if piece.strip() else self._blank_length + len(piece)
        if self._blank_length > _LONG_BLANK and not self._finished:
            self._blanks.append(piece)
            return
        self._pending += "".join([*self._blanks, piece])
        self._blanks = []
        while state := self._state():
            self._state = state

    def _start(self) -> _State | None:
        """Some templates leave it to the model to open its reasoning."""
        text = self._pending.lstrip()
        if text.startswith(THINK):
            self._pending = text.removeprefix(THINK)
            self._in_reasoning = True
            return self._before_reasoning
        return None if self._may_become(text, THINK) else self._content

    def _before_reasoning(self) -> _State | None:
        self._pending = self._pending.lstrip()
        return self._reasoning if self._pending else None

    def _reasoning(self) -> _State | None:
        tag = self._emit_until([END_THINK, CALL] if self._functions else [END_THINK], Reasoning)
        if tag == END_THINK:
            return self._end_think
        return self._open_call if tag else None

    def _end_think(self) -> _State | None:
        self._pending = self._pending.lstrip().removeprefix(END_THINK)
        self._in_reasoning = self._awaits_end_think = False
        return self._after_reasoning

    def _after_reasoning(self) -> _State | None:
        self._pending = self._pending.lstrip("\n")
        return self._content if self._pending else None

    def _content(self) -> _State | None:
        if not self._functions:
            self._emit(len(self._pending), Content)
            return None
        tag = self._emit_until([CALL, *_SLIPPED_OPENINGS, *[END_THINK] * self._awaits_end_think], Content)
        if tag == END_THINK:
            return self._end_think
        return self._open_call if tag else None

    def _open_call(self) -> _State | None:
        """`_pending` starts with an opening and its padding."""
        body = self._pending.lstrip()
        if tags := _OPENING_TAGS.match(body):
            body = body[tags.end() :]
            if self._may_become(body, CALL):
                return None
            if body.startswith("["):
                return self._open_listed_call(body[1:].lstrip(), otherwise=lambda: self._begin_call(body, tagged=True))
        elif not body.startswith((FUNCTION, "{")):
            body = body.partition("\n")[2]
        return self._begin_call(body, tagged=bool(tags))

    def _open_listed_call(self, body: str, *, otherwise: Callable[[], _State]) -> _State | None:
        if self._may_become(body, "{"):
            return None
        return self._begin_call(body, tagged=True, in_list=True) if body.startswith("{") else otherwise()

    def _begin_call(self, body: str, *, tagged: bool, in_list: bool = False) -> _State:
        """`body` is the end of `_pending`."""
        reader = (JsonCallReader if body.startswith("{") else TaggedCallReader)(self._functions)
        self._call = _OpenCall(self._pending[: len(self._pending) - len(body)], tagged, reader, in_list)
        self._pending = body
        return self._read_call

    def _read_call(self) -> _State | None:
        call = self._call
        assert call is not None
        text, self._pending = self._pending, ""
        call.body.append(text)
        call.end = call.reader.push(text, final=self._finished)
        if call.end:
            self._pending = call.end.rest
            return self._end_call
        if call.tagged and call.reader.name:
            self._send_progress(call, call.reader.name)
        return None

    def _end_call(self) -> _State | None:
        call = self._call
        assert call is not None and call.end is not None
        found, following = call.end.call, self._pending.lstrip()
        if found and not call.tagged:  # it may be prose, unless all the rest is right
            if not call.end.closed and self._may_become(following, END_CALL):
                return None
            closed = call.end.closed or following.startswith(END_CALL)
            plain_without_wrapper = isinstance(call.reader, TaggedCallReader) and not self._in_code
            if found.name not in self._functions or not (closed or plain_without_wrapper):
                found = None
        if found is None:
            body = "".join(call.body)
            return self._abandon(call, body[: len(body) - len(call.end.rest)])
        self._send_progress(call, found.name)
        self._events.append(found)
        self._awaits_end_think |= self._in_reasoning
        self._in_reasoning = False
        return self._after_listed_call if call.in_list else self._after_call

    def _abandon(self, call: _OpenCall, body: str) -> _State:
        """The opening is text after all. What follows it is read again, as it may hold a good call."""
        if call.started:
            self._events.append(CallAbandoned())
        text = call.opening + body + self._pending
        length = len(call.opening.rstrip()) if call.tagged else len(call.opening) + 1
        if len(body) > _PIECE:
            self._rereadings += 1
            if self._rereadings > _MOST_REREADINGS:
                length = len(call.opening + body)
        self._pending = text[:length]
        self._emit(length, Reasoning if self._in_reasoning else Content)
        self._unread.extendleft(reversed(_pieces(text[length:])))
        return self._reasoning if self._in_reasoning else self._content

    def _send_progress(self, call: _OpenCall, name: str) -> None:
        if not call.started:
            self._events.append(CallStart(name))
            call.started = True
        if text := call.reader.new_arguments():
            self._events.append(CallArguments(text))

    def _after_listed_call(self) -> _State | None:
        text = self._pending.lstrip()
        if text.startswith(","):
            return self._open_listed_call(text[1:].lstrip(), otherwise=lambda: self._content)
        if text.startswith("]"):
            self._pending = text[1:]
        return self._after_call if text else None

    def _after_call(self) -> _State | None:
        """Passes over a closing tag that is left, doubled or cut."""
        text = self._pending.lstrip()
        if self._may_become(text, END_CALL) or not text:
            return None
        line = END_CALL if text.startswith(END_CALL) else text.partition("\n")[0]
        if not END_CALL.startswith(line):
            return self._content
        self._pending = text.removeprefix(line)
        return self._after_call

    def _may_become(self, text: str, tag: str) -> bool:
        return tag.startswith(text) and text != tag and not self._finished

    def _emit_until(self, tags: list[str], kind: type[Reasoning | Content]) -> str | None:
        """Emits all that cannot be one of `tags` or the whitespace before it. Returns the tag, once one has come."""
        text = self._pending
        starts = {tag: text.index(tag) for tag in tags if tag in text}
        first = min(starts, key=starts.__getitem__, default=None)
        if self._finished and first is None:
            self._emit(len(text), kind)
        else:
            end = starts[first] if first else unfinished_start(text, tags)
            self._emit(len(text[:end].rstrip()), kind)
        return first

    def _emit(self, length: int, kind: type[Reasoning | Content]) -> None:
        if length:
            self._events.append(kind(self._pending[:length]))
            if kind is Content and self._pending.count("`", 0, length) % 2:
                self._in_code = not self._in_code
            self._pending = self._pending[length:]


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


class ReplyParser:
    """Gives reasoning and content as they come, and each call when it is whole."""

    def __init__(self, *, in_reasoning: bool, tools: Sequence[Mapping[str, Any]] | None) -> None:
        self._parser = EventParser(in_reasoning=in_reasoning, tools=tools)

    def push(self, text: str) -> list[ReplyPart]:
        return _parts(self._parser.push(text))

    def finish(self) -> list[ReplyPart]:
        """What was held. A call that was cut off before its function's end comes back as content."""
        return _parts(self._parser.finish())


def _parts(events: list[ReplyEvent]) -> list[ReplyPart]:
    return [event for event in events if isinstance(event, Reasoning | Content | ToolCall)]
