"""Chooses the command, and turns a mistake or a closed pipe into an exit status."""

import contextlib
import importlib
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from strata_jax.cli import flags
from strata_jax.cli.commands import COMMANDS, RUNNERS, help_for, overview
from strata_jax.errors import StrataError
from strata_jax.flag_parser import HELP_FLAGS, UnknownFlag, find
from strata_jax.options import LoadOptions

_MISTAKE = 2
_PIPE_CLOSED = 141  # as a shell reports SIGPIPE


def _parse(name: str, words: Sequence[str]) -> flags.Given:
    command = COMMANDS[name]
    try:
        given = flags.parse(words, command.flags)
    except UnknownFlag as error:
        offers = {other: flags.defined(each.flags.values()) for other, each in COMMANDS.items()}
        owners = [other for other, offered in offers.items() if find(error.written, offered) is not None]
        if not owners:
            raise
        raise StrataError(f"{error.written} is a flag of {', '.join(owners)}, not of {name}") from error
    if "model" in command.flags and not given.get("model"):
        raise StrataError(f"{name} needs --model: a GGUF, a Hugging Face folder or a hub id")
    LoadOptions.of(**flags.chosen(given, LoadOptions))  # a bad value need not wait for JAX's import
    return given


@contextlib.contextmanager
def _logging_to_stderr(level: int, name: str = "strata_jax") -> Iterator[None]:
    logger, handler = logging.getLogger(name), logging.StreamHandler(sys.stderr)
    before = logger.level, logger.propagate
    logger.setLevel(level)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


def _run_runner(name: str, words: Sequence[str]) -> int:
    try:
        module = importlib.import_module(f"strata_jax.runners.{RUNNERS[name].module}")
    except ModuleNotFoundError as error:
        if error.name != "optax":
            raise
        raise StrataError(f"{name} needs optax: pip install 'strata-jax[train]'") from error
    with _logging_to_stderr(logging.INFO, module.COMMAND.logger):
        return module.COMMAND.run(words)


def _dispatch(words: Sequence[str]) -> int:
    if not words:
        raise StrataError(f"give a command\n{overview()}")
    name, *rest = words
    if name == "--version":
        print("strata-jax", importlib.metadata.version("strata-jax"))
    elif name in (*HELP_FLAGS, "help"):
        if rest and rest[0] in COMMANDS | RUNNERS:
            return _dispatch([rest[0], "--help"])
        print(overview())
    elif name in RUNNERS:
        return _run_runner(name, rest)
    elif name not in COMMANDS:
        raise StrataError(f"{name!r:.80} is not a command; the first word is one of {', '.join(COMMANDS | RUNNERS)}")
    elif any(word in HELP_FLAGS for word in rest):
        print(help_for(name))
    else:
        given = _parse(name, rest)
        with _logging_to_stderr(logging.WARNING if given.get("quiet") else logging.INFO):
            importlib.import_module(f"strata_jax.cli.{name}").run(given)
    return 0


def run(words: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    try:
        status = _dispatch(words)
        sys.stdout.flush()
    except StrataError as error:
        print(f"strata-jax: {error}", file=sys.stderr)
        return _MISTAKE
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        return _PIPE_CLOSED
    return status
