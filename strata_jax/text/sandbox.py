"""Runs a chat template, which is a program from a downloaded file, with the helpers that transformers gives it."""

import datetime
import json
import time
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from strata_jax.errors import StrataError
from strata_jax.text.interruption import stop_if_abandoned
from strata_jax.text.tokenizer import AS_TEXT

MAX_SECONDS = 5.0  # of processor time, for one rendering
MAX_LENGTH = 1 << 26  # of the output, and of any string or list made on the way
_MAX_BITS = 4096  # of a product or a power
_DEADLINE = "the deadline"  # a name that no template can spell


class TemplateRefusal(StrataError):
    """The template does not take these messages, though it may take others."""


class Template:
    def __init__(self, source: str) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters.update(tojson=_to_json, bounded=_bounded)
        environment.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        try:
            tree = _AddBounds().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise StrataError(f"the model's chat template cannot be read: {error}") from error

    def render(self, variables: dict[str, Any]) -> str:
        pieces, length = [], 0
        try:
            for piece in self._template.generate({**variables, _DEADLINE: time.thread_time() + MAX_SECONDS}):
                pieces.append(piece)
                length += len(piece)
                _check_length(length)
        except StrataError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise TemplateRefusal(f"the chat template failed: {type(error).__name__}: {_plain(error)}") from error
        return "".join(pieces)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return _bounded(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_BITS:
                raise StrataError(f"the chat template makes a number of more than {_MAX_BITS} bits")
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, str | list | tuple) and isinstance(times, int):
                    _check_length(len(items) * times)
        return _bounded(context, super().call_binop(context, operator, left, right))


class _AddBounds(NodeTransformer):
    """Jinja's sandbox has no hook for loops or for `~`, so their values are sent through a filter."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = self._filtered(node.iter)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return self._filtered(self.generic_visit(node))

    @staticmethod
    def _filtered(node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, "bounded", [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training; here it only gives its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@jinja2.pass_context
def _bounded(context: Context, value: Any) -> Any:
    stop_if_abandoned()
    if time.thread_time() > context[_DEADLINE]:
        raise StrataError(f"the chat template ran for more than {MAX_SECONDS:g} seconds")
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise StrataError(f"the chat template makes more than {MAX_LENGTH} characters")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own, this keeps the keys' order and does not escape HTML."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    if ensure_ascii:  # done here so that the marks survive
        return "".join(c if c.isascii() or c == AS_TEXT else json.dumps(c)[1:-1] for c in text)
    return text


def _refuse(reason: object) -> NoReturn:
    raise TemplateRefusal(f"the chat template refused the messages: {_plain(reason)}")


def _strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)


def _plain(reason: object) -> str:
    return str(reason).replace(AS_TEXT, "")
