"""Function calls as a reply's parser gives them, and the reader of calls that are written as JSON."""

import abc
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

CALL, END_CALL = "<tool_call>", "</tool_call>"

type Functions = Mapping[str, Mapping[str, Any]]  # the tools that were offered, by name

_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*')


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallEnd(NamedTuple):
    call: ToolCall | None  # None if its meaning is not plain
    rest: str = ""  # the text after it
    closed: bool = False  # whether </tool_call> ended it


class CallReader(abc.ABC):
    """Reads one call while it is written. `name` and `new_arguments` give what no later text can change."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self.name: str | None = None
        self._untaken: list[str] = []
        self._written = 0  # characters of the arguments

    @abc.abstractmethod
    def push(self, text: str, *, final: bool) -> CallEnd | None:
        """None while the call goes on."""

    def new_arguments(self) -> str:
        """The next piece of a JSON object, which is complete once the call has ended well."""
        pieces, self._untaken = self._untaken, []
        return "".join(pieces)

    def _write(self, arguments: str) -> None:
        self._untaken.append(arguments)
        self._written += len(arguments)


class JsonCallReader(CallReader):
    """{"name": NAME, "arguments": {...}}, which ends with its last brace."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._characters: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = self._in_arguments = self._past_head = False

    def push(self, text: str, *, final: bool) -> CallEnd | None:
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                if character < " ":  # models do write raw newlines in strings
                    character = json.dumps(character)[1:-1]
            elif character == "<":
                return CallEnd(None, text[index:])
            else:
                self._follow_structure(character)
            self._characters.append(character)
            if self._in_arguments:
                self._write(character)
            if not self._depth:
                return CallEnd(self._call(), text[index + 1 :])
        return CallEnd(None) if final else None

    def _follow_structure(self, character: str) -> None:
        self._in_string = character == '"'
        if character == "{" and self._depth == 1 and not self._past_head:
            self._past_head = True
            if head := _JSON_HEAD.fullmatch("".join(self._characters)):
                self.name, self._in_arguments = head[1], True
        self._depth += (character in "{[") - (character in "}]")
        if self._depth == 1:  # the closing brace is held back, so that a bad call never looks complete
            self._in_arguments = False

    def _call(self) -> ToolCall | None:
        try:
            call = strict_json("".join(self._characters))
            name, arguments = call.get("name"), call.get("arguments", {})
            arguments = strict_json(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        if call.keys() - {"name", "arguments"} or not (isinstance(name, str) and name and isinstance(arguments, dict)):
            return None
        self._write("}" if self.name else to_json(arguments))
        return ToolCall(name, arguments)


def to_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, ensure_ascii=False)


def strict_json(text: str) -> Any:
    """Also refuses what Python reads but a client could not be sent: NaN, infinities and lone surrogates."""
    try:
        value = json.loads(text, strict=False)
        to_json(value).encode()
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    return value
