"""`strata-jax chat`: a conversation in the terminal. Replies go to standard output, and all else to standard error."""

import contextlib
import importlib
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from strata_jax.cli import session
from strata_jax.cli.flags import Given
from strata_jax.engine.engine import Engine
from strata_jax.errors import StrataError
from strata_jax.files import user_path
from strata_jax.text import Content, Picture, Reasoning, ReplyParser, ReplyPart

type Message = dict[str, Any]


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        _note("/image FILE adds a picture to your next message. /retry writes the last reply again.")
        _note("/reset starts over. /exit or Ctrl-D ends. Ctrl-C stops a reply.")
    while True:
        try:
            line = input("> " if typed else "").lstrip("\ufeff").rstrip("\r")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise StrataError(f"standard input is not {error.encoding} text") from error
        if line.strip() == "/exit":
            return
        if line.strip():
            yield line


def _show(parts: Iterable[ReplyPart], message: Message) -> None:
    for part in parts:
        if isinstance(part, Reasoning):
            message["reasoning_content"] = message.get("reasoning_content", "") + part.text
            print(part.text, end="", file=sys.stderr, flush=True)
        elif isinstance(part, Content):
            if "reasoning_content" in message and not message["content"]:
                _note("\n")
            message["content"] += part.text
            print(part.text, end="", flush=True)


def _reply(engine: Engine, messages: list[Message], given: Given, options: Given) -> Message:
    prompt = engine.template.prompt(messages, **session.template_variables(given))
    parser = ReplyParser(in_reasoning=engine.template.starts_in_reasoning(prompt.ids), tools=None)
    message = {"role": "assistant", "content": ""}
    with contextlib.closing(engine.stream(prompt, **options)) as stream:
        try:
            for piece in stream:
                _show(parser.push(piece), message)
            _show(parser.finish(), message)
            report = stream.result.summary() + ("; cut off" if stream.result.finish_reason == "length" else "")
        except KeyboardInterrupt:
            report = "stopped"
    print(flush=True)
    _note(f"[{report}]")
    return message


def _picture(engine: Engine, typed: str) -> Picture:
    """A file that is dragged into a terminal arrives quoted, or with backslashes."""
    if not typed:
        raise StrataError("/image needs a picture's path")
    path = typed
    if not os.path.exists(user_path(typed)):
        with contextlib.suppress(ValueError):
            [path] = shlex.split(typed)
    return engine.template.picture(path)


def run(given: Given) -> None:
    options = session.reply_options(given)
    with session.loaded(given) as engine:
        options = {"max_new_tokens": engine.plan.max_context, "seed": 0} | options
        turns: list[Message] = []
        attached: list[Picture] = []

        def answered(asked: list[Message]) -> list[Message]:
            return [*asked, _reply(engine, [*session.opening_messages(given), *asked], given, options)]

        for line in _lines():
            try:
                match line.strip().split(maxsplit=1):
                    case ["/reset"]:
                        turns, attached = [], []
                    case ["/image", *typed]:
                        attached.append(_picture(engine, "".join(typed)))
                        _note(f"[a picture of {attached[-1].tokens} tokens goes with your next message]")
                    case ["/retry"] if not turns:
                        _note("there is no reply to write again")
                    case ["/retry"]:
                        options["seed"] = (options["seed"] + 1) % 2**64
                        turns = answered(turns[:-1])
                    case _:
                        turns, attached = answered([*turns, session.user_message(line, attached)]), []
            except StrataError as error:
                if not sys.stdin.isatty():
                    raise
                _note(f"{error}. The conversation is as it was; /reset starts over.")
        if attached:
            _note("the last /image was not sent, as no message followed it")
