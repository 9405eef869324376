"""Reads a call in Qwen's tag format, in which a model may drop, double or cut a tag.

    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Values are not escaped, so one may mention a tag. Tags are therefore held until what follows shows what they are.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from strata_jax.text.argument_types import ArgumentTypes
from strata_jax.text.tool_calls import CALL, END_CALL, CallEnd, CallReader, Functions, ToolCall, to_json

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

_TAGS = (CALL, END_CALL, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)
_CUT, _SPACE, _TEXT = "a cut tag", "whitespace", "text"
_LEXEME = re.compile(r"<[^<>\n]{0,1024}>?|\s+|[^<\s]+")
_OWN_ELEMENT = re.compile(r"<(function|parameter)[\s>]")
_MOST_HELD_TAGS = 16  # a longer run of tags is no slip, but a value's own text


class _Lexeme(NamedTuple):
    kind: str  # one of _TAGS, or _CUT, _SPACE or _TEXT
    text: str
    starts_line: bool

    @property
    def label(self) -> str:
        """The name or the key in an opening tag."""
        return self.text.partition("=")[2].removesuffix(">").strip()

    @property
    def whole(self) -> bool:
        return self.text.endswith(">")


class _Argument:
    def __init__(self, opening: _Lexeme | None, markup_before: str = "") -> None:
        self.opening = opening  # None if that tag was dropped
        self.key = opening.label if opening and opening.whole else None
        self.markup_before = markup_before  # between the last argument and this one, in case the two are one after all
        self.pieces: list[str] = []
        self.is_blank = True
        self._ending = ""
        self._own_closing_tags: set[str] = set()

    def add(self, text: str) -> None:
        self.pieces.append(text)
        self.is_blank = self.is_blank and not text.strip()
        recent = self._ending + text
        self._own_closing_tags.update(f"</{name}>" for name in _OWN_ELEMENT.findall(recent))
        self._ending = recent[-len(PARAMETER) :]

    def opens(self, closing_tag: str) -> bool:
        """Whether the value is XML with an element of its own that this tag would close."""
        return closing_tag in self._own_closing_tags


def _value(pieces: list[str]) -> str:
    return "".join(pieces).removeprefix("\n").removesuffix("\n")


def _may_be_tag(text: str) -> bool:
    return text.startswith((FUNCTION, PARAMETER)) or any(tag.startswith(text) for tag in _TAGS)


def _kind(text: str, starts_line: bool) -> str:
    if text.isspace():
        return _SPACE
    if not _may_be_tag(text) or not (starts_line or text.endswith(">")):
        return _TEXT
    return next((tag for tag in _TAGS if text.startswith(tag)), _CUT)


def _joined(lexemes: list[_Lexeme]) -> str:
    return "".join(each.text for each in lexemes)


class _Preview:
    """Writes the JSON of the arguments up to the first that slipped, or whose type depends on those after it."""

    def __init__(self, types: ArgumentTypes, write: Callable[[str], None]) -> None:
        self._types, self._write = types, write
        self._keys: set[str] = set()  # of the arguments that are written whole
        self._next = 0  # the index of the argument that is not
        self._pieces_written = self._characters_written = 0  # of that one
        self._stopped = False
        write("{")

    def follow(self, found: list[_Argument]) -> None:
        while not self._stopped and self._next < len(found):
            argument = found[self._next]
            is_last = self._next + 1 == len(found)
            if argument.key is None or (not is_last and found[self._next + 1].opening is None):
                self._stopped = True
            elif is_last:
                return self._write_part(argument.key, argument)
            else:
                self._write_whole(argument.key, argument)

    def _label(self, key: str) -> str:
        return f"{', ' if self._keys else ''}{to_json(key)}: "

    def _write_whole(self, key: str, argument: _Argument) -> None:
        if key not in self._keys:
            readings = self._types.readings(key, _value(argument.pieces))
            if len(readings) > 1:
                self._stopped = True
                return
            self._write((self._label(key) + to_json(readings[0]))[self._characters_written :])
            self._keys.add(key)
        self._next += 1
        self._pieces_written = self._characters_written = 0

    def _write_part(self, key: str, argument: _Argument) -> None:
        """Only a string can be given in part."""
        if argument.is_blank or key in self._keys or not (self._pieces_written or self._types.is_string(key)):
            return
        text = "".join(argument.pieces[self._pieces_written :])
        if self._pieces_written:
            written = to_json(text)[1:-1]
        else:
            written = self._label(key) + to_json(text.removeprefix("\n"))[:-1]
        self._write(written)
        self._pieces_written = len(argument.pieces)
        self._characters_written += len(written)


class TaggedCallReader(CallReader):
    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._types_of = functools.cache(lambda name: ArgumentTypes(functions.get(name, {})))
        self._unread = ""
        self._starts_line = True
        self._function: _Lexeme | None = None
        self._found: list[_Argument] = []
        self._held: list[_Lexeme] = []  # the tags and whitespace since the last text
        self._preview: _Preview | None = None

    def push(self, text: str, *, final: bool) -> CallEnd | None:
        text, self._unread = self._unread + text, ""
        for match in _LEXEME.finditer(text):
            if match.end() == len(text) and not final and _may_be_tag(match[0]) and not match[0].endswith(">"):
                self._unread = match[0]
                break
            lexeme = _Lexeme(_kind(match[0], self._starts_line), match[0], self._starts_line)
            self._starts_line = match[0].endswith("\n")
            if end := self._take(lexeme):
                return end._replace(rest=end.rest + text[match.end() :])
        if final:
            return self._end("", closed=False) if self._function_has_ended() else CallEnd(None)
        self._publish()
        return None

    # Telling markup from values

    def _holds(self, kind: str) -> bool:
        return any(each.kind == kind for each in self._held)

    def _is_markup(self, closing_tag: str) -> bool:
        """Whether such a tag is held, on a line of its own, and is not the value's own XML."""
        alone = any(each.kind == closing_tag and each.starts_line for each in self._held)
        return alone and not self._found[-1].opens(closing_tag)

    def _function_has_ended(self) -> bool:
        """Without </tool_call>."""
        if not self._found:
            return self._holds(END_FUNCTION)
        return self._holds(END_PARAMETER) and self._holds(END_FUNCTION) and not self._found[-1].opens(END_FUNCTION)

    def _take(self, lexeme: _Lexeme) -> CallEnd | None:
        if lexeme.kind in (_TEXT, CALL, FUNCTION) and self._function_has_ended():
            return self._end(lexeme.text, closed=False)
        if lexeme.kind == END_CALL and (not self._found or self._value_end() is not None):
            return self._end("", closed=True)
        if lexeme.kind == FUNCTION and not self._found:
            if self._function and self._function.label != lexeme.label:
                return CallEnd(None)
            self._function, self._held = lexeme, []
        elif lexeme.kind == PARAMETER and (not self._found or lexeme.starts_line or self._holds(END_PARAMETER)):
            self._begin_argument(lexeme)
        elif lexeme.kind != _TEXT:
            return self._hold(lexeme)
        elif not self._found and self._function is None and not self._holds(_CUT):
            return CallEnd(None)
        elif not self._found or self._is_markup(END_PARAMETER):
            self._begin_unnamed_argument(lexeme.text)
        else:
            self._found[-1].add(_joined(self._held) + lexeme.text)
            self._held = []
        return None

    def _hold(self, lexeme: _Lexeme) -> CallEnd | None:
        if lexeme.kind == _SPACE and self._held and self._held[-1].kind == _SPACE:
            self._held[-1] = self._held[-1]._replace(text=self._held[-1].text + lexeme.text)
            return None
        self._held.append(lexeme)
        tags = [index for index, each in enumerate(self._held) if each.kind != _SPACE]
        if len(tags) > _MOST_HELD_TAGS:
            if not self._found:
                return CallEnd(None)
            self._found[-1].add(_joined(self._held[: tags[0] + 1]))
            del self._held[: tags[0] + 1]
        return None

    def _value_end(self) -> int | None:
        """The index of the held tag that ends the value, if the markup is complete."""
        closing = [i for i, each in enumerate(self._held) if each.kind == END_PARAMETER]
        if closing and self._found[-1].opens(END_PARAMETER):
            return closing[-1]
        stand_ins = [i for i, each in enumerate(self._held) if each.kind in (_CUT, END_FUNCTION)]
        alone = [i for i in closing or stand_ins if self._held[i].starts_line]
        if not closing and self._found[-1].key is None:
            return len(self._held) if self._holds(END_FUNCTION) else None
        return next(iter(alone or closing), None)

    def _end_value(self) -> str:
        """Returns the markup after the value."""
        end = self._value_end() if self._found else 0
        value, markup = self._held[:end], [] if end is None else self._held[end:]
        if value:
            self._found[-1].add(_joined(value))
        self._held = []
        return _joined(markup)

    def _begin_argument(self, opening: _Lexeme) -> None:
        last = self._found[-1] if self._found else None
        doubled = last and last.key == opening.label and last.is_blank and not _joined(self._held).strip()
        if doubled:
            self._held = []
        else:
            self._end_value()
            self._found.append(_Argument(opening))

    def _begin_unnamed_argument(self, text: str) -> None:
        tags = [each for each in self._held if each.kind != _SPACE]
        opening = tags[-1] if tags and tags[-1].kind == _CUT else None
        markup = self._end_value()
        padding = markup[len(markup.rstrip()) :]
        self._found.append(_Argument(opening, markup.rstrip()))
        self._found[-1].add(padding + text)

    # The call's meaning

    def _end(self, rest: str, *, closed: bool) -> CallEnd:
        if self._found and self._found[-1].key is None and not self._holds(END_PARAMETER):
            return CallEnd(None)  # stray text, with neither of a parameter's tags
        self._end_value()
        name = self._plain_name()
        texts = self._plain_arguments(self._types_of(name)) if name else None
        if name is None or texts is None:
            return CallEnd(None)
        call = ToolCall(name, self._types_of(name).typed(texts))
        self._write(to_json(call.arguments)[self._written :])
        return CallEnd(call, rest, closed)

    def _plain_name(self) -> str | None:
        """Where the name is dropped or cut, the one function that takes these arguments."""
        if self._function and self._function.whole:
            return self._function.label or None
        beginning = self._function.label if self._function else ""
        keys = {each.key for each in self._found}
        fitting = [
            name
            for name in self._functions
            if name.startswith(beginning) and self._types_of(name).required <= keys <= self._types_of(name).keys
        ]
        return fitting[0] if len(fitting) == 1 and (beginning or keys) else None

    def _plain_arguments(self, types: ArgumentTypes) -> dict[str, str] | None:
        """Where a key is dropped or cut, the one that is missing. A key may come again, but only with its value."""
        missing = types.keys - {each.key for each in self._found}
        given: list[tuple[str, list[str]]] = []
        for argument in self._found:
            if argument.opening is None and given and types.keys and not missing:
                # Every key is given, so the </parameter> before this text was part of a value.
                given[-1][1].extend([argument.markup_before, *argument.pieces])
                continue
            if argument.key is not None:
                keys = [argument.key]
            elif argument.opening:
                keys = [key for key in missing if key.startswith(argument.opening.label)]
            else:
                keys = list(missing) if missing <= types.required else []
            if len(keys) != 1:
                return None
            given.append((keys[0], list(argument.pieces)))
        texts: dict[str, str] = {}
        for key, pieces in given:
            if texts.setdefault(key, text := _value(pieces)) != text:
                return None
        return texts

    def _publish(self) -> None:
        if self._preview is None and self._function and self._function.whole and self._function.label:
            self.name = self._function.label
            self._preview = _Preview(self._types_of(self.name), self._write)
        if self._preview:
            self._preview.follow(self._found)
