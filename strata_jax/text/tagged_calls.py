"""Reads a call in Qwen's tag format, in which a model may drop, double or cut a tag.

    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Values are not escaped, so one may mention a tag. Tags are therefore held until what follows shows what they are.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from strata_jax.text import schemas
from strata_jax.text.tool_calls import CALL, END_CALL, CallEnd, CallReader, Functions, ToolCall, strict_json, to_json

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

_TAGS = (CALL, END_CALL, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)
_CUT, _SPACE, _TEXT = "a cut tag", "whitespace", "text"
_LEXEME = re.compile(r"<[^<>\n]*>?|\s+|[^<\s]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # how the templates print these in old calls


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


@dataclass
class _Argument:
    opening: _Lexeme | None  # None if that tag was dropped
    text: str = ""
    markup_before: str = ""  # between the last argument and this one, in case the two are one after all

    @property
    def key(self) -> str | None:
        return self.opening.label if self.opening and self.opening.whole else None

    @property
    def value(self) -> str:
        return self.text.removeprefix("\n").removesuffix("\n")

    def opens(self, closing_tag: str) -> bool:
        """Whether the value is XML with an element of its own that this tag would close."""
        return re.search(rf"<{closing_tag[2:-1]}[\s>]", self.text) is not None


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


class TaggedCallReader(CallReader):
    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._unread = ""
        self._starts_line = True
        self._function: _Lexeme | None = None
        self._found: list[_Argument] = []
        self._held: list[_Lexeme] = []  # the tags and whitespace since the last text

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
            self._held.append(lexeme)
        elif not self._found and self._function is None and not self._holds(_CUT):
            return CallEnd(None)
        elif not self._found or self._is_markup(END_PARAMETER):
            self._begin_unnamed_argument(lexeme.text)
        else:
            self._found[-1].text += _joined(self._held) + lexeme.text
            self._held = []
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
            self._found[-1].text += _joined(value)
        self._held = []
        return _joined(markup)

    def _begin_argument(self, opening: _Lexeme) -> None:
        last = self._found[-1] if self._found else None
        doubled = last and last.key == opening.label and not (last.text + _joined(self._held)).strip()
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
        self._found.append(_Argument(opening, padding + text, markup.rstrip()))

    # The call's meaning

    def _end(self, rest: str, *, closed: bool) -> CallEnd:
        if self._found and self._found[-1].key is None and not self._holds(END_PARAMETER):
            return CallEnd(None)  # stray text, with neither of a parameter's tags
        self._end_value()
        name = self._plain_name()
        texts = self._plain_arguments(name) if name else None
        if name is None or texts is None:
            return CallEnd(None)
        call = ToolCall(name, {key: self._typed(name, key, text) for key, text in texts.items()})
        self.arguments = to_json(call.arguments)
        return CallEnd(call, rest, closed)

    def _parameters(self, name: str) -> Any:
        return schemas.at(self._functions, name, "parameters")

    def _plain_name(self) -> str | None:
        """Where the name is dropped or cut, the one function that takes these arguments."""
        if self._function and self._function.whole:
            return self._function.label or None
        beginning = self._function.label if self._function else ""
        keys = {each.key for each in self._found}
        fitting = [
            name
            for name in self._functions
            if name.startswith(beginning)
            and set(schemas.required_of(self._parameters(name))) <= keys
            and keys <= set(schemas.properties_of(self._parameters(name)))
        ]
        return fitting[0] if len(fitting) == 1 and (beginning or keys) else None

    def _plain_arguments(self, name: str) -> dict[str, str] | None:
        """Where a key is dropped or cut, the one that is missing."""
        properties = schemas.properties_of(self._parameters(name))
        missing = [key for key in properties if all(each.key != key for each in self._found)]
        arguments: dict[str, _Argument] = {}
        for argument in self._found:
            if argument.opening is None and arguments and properties and not missing:
                # Every key is given, so the </parameter> before this text was part of a value.
                next(reversed(arguments.values())).text += argument.markup_before + argument.text
                continue
            if argument.key is not None:
                keys = [argument.key]
            elif argument.opening:
                keys = [key for key in missing if key.startswith(argument.opening.label)]
            else:
                keys = missing if set(missing) <= set(schemas.required_of(self._parameters(name))) else []
            if len(keys) != 1 or keys[0] in arguments:
                return None
            arguments[keys[0]] = _Argument(argument.opening, argument.text)
        return {key: argument.value for key, argument in arguments.items()}

    def _bare_types(self, name: str, key: str) -> set[str]:
        """The types that this value may have, of which a string is written bare. None, if all is written as JSON."""
        parameters = self._parameters(name)
        schema = schemas.properties_of(parameters).get(key)
        if schemas.at(self._functions, name, "strict") and not schemas.bare_string(schema, parameters):
            return set()
        return schemas.types_of(schema, parameters)

    def _typed(self, name: str, key: str, text: str) -> Any:
        """Strings are written bare and other values as JSON, so only the schema tells 7 from "7"."""
        try:
            value = strict_json(_PYTHON_WORDS.get(text.strip(), text))
        except ValueError:
            return text
        types = self._bare_types(name, key)
        fits = "string" not in types or (not isinstance(value, str) and schemas.JSON_TYPES[type(value)] & types)
        return value if fits else text

    def _publish(self) -> None:
        """The arguments up to the first that slipped. Of the last, only a string can be given in part."""
        if self._function is None or not self._function.whole or not self._function.label:
            return
        self.name = name = self._function.label
        entries = []
        for argument, following in zip(self._found, [*self._found[1:], None], strict=False):
            if (key := argument.key) is None:
                break
            if following is not None and following.opening is not None:
                entries.append(f"{to_json(key)}: {to_json(self._typed(name, key, argument.value))}")
                continue
            if self._bare_types(name, key) == {"string"}:
                entries.append(f"{to_json(key)}: {to_json(argument.value)[:-1]}")
            break
        self.arguments = "{" + ", ".join(entries)
