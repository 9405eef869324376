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
    """Reads one call while it is written. `name` and `arguments` hold what no later text can change."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self.name: str | None = None
        self.arguments = ""  # the beginning of a JSON object; all of it once the call has ended well

    @abc.abstractmethod
    def push(self, text: str, *, final: bool) -> CallEnd | None:
        """None while the call goes on."""


class JsonCallReader(CallReader):
    """{"name": NAME, "arguments": {...}}, which ends with its last brace."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._text = ""
        self._depth = 0
        self._in_string = self._escaped = self._in_arguments = False

    def push(self, text: str, *, final: bool) -> CallEnd | None:
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                if character < " ":  # models do write raw newlines in strings
                    character = json.dumps(character)[1:-1]
            elif character == "<":
                return CallEnd(None)
            else:
                self._follow_structure(character)
            self._text += character
            if self._in_arguments:
                self.arguments += character
            if not self._depth:
                return CallEnd(self._call(), text[index + 1 :])
        return CallEnd(None) if final else None

    def _follow_structure(self, character: str) -> None:
        self._in_string = character == '"'
        if character == "{" and self._depth == 1 and (head := _JSON_HEAD.fullmatch(self._text)):
            self.name, self._in_arguments = head[1], True
        self._depth += (character in "{[") - (character in "}]")
        if self._depth == 1:  # the closing brace is held back, so that a bad call never looks complete
            self._in_arguments = False

    def _call(self) -> ToolCall | None:
        try:
            call = strict_json(self._text)
            name, arguments = call.get("name"), call.get("arguments", {})
            arguments = strict_json(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        if call.keys() - {"name", "arguments"} or not (isinstance(name, str) and name and isinstance(arguments, dict)):
            return None
        self.arguments = self.arguments + "}" if self.name else to_json(arguments)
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
