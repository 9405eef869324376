import dataclasses
import re
from pathlib import Path

import pytest

from strata_jax.cli import flags
from strata_jax.cli.commands import COMMANDS
from strata_jax.options import GenerateOptions, LoadOptions


def parsed(*words):
    return flags.parse(words, COMMANDS["generate"].flags)


@pytest.mark.parametrize(
    ("words", "given"),
    [
        (["--main-device", "1"], {"main_device": "1"}),
        (["--main_device=gpu:1"], {"main_device": "gpu:1"}),
        (["--max-new", "3", "--slots", "2"], {"max_new_tokens": "3", "batch": "2"}),
        (["--noreuse", "--auto-roles"], {"reuse": False, "auto_roles": True}),
        (["--no-reuse", "--nodraft-chain-batch"], {"reuse": False, "draft_chain_batch": False}),
        (["--reuse=false"], {"reuse": False}),
        (["--stop", "a,b", "--stop=c"], {"stop": ["a,b", "c"]}),
        (["--prompt", "--a-b=c", "--seed", "-1"], {"prompt": "--a-b=c", "seed": "-1"}),
    ],
)
def test_spellings(words, given):
    assert parsed(*words) == given


def test_every_option_is_a_flag():
    names = {field.name for options in (LoadOptions, GenerateOptions) for field in dataclasses.fields(options)}
    assert names - COMMANDS["generate"].flags.keys() == {"drafter"}  # a Python function


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_a_commands_own_flags(run, command):
    status, out, _ = run(command, "--help")
    listed = {"--" + name for name in re.findall(r"^  --(?:\[no\])?([a-z-]+)", out, re.M)}
    assert (status, listed) == (0, {flag.shown for flag in COMMANDS[command].flags.values()})
    assert command in run("--help").out


def test_the_manual_has_every_flag_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "flags.md").read_text().partition("## From Strata")[0]
    documented = dict(re.findall(r"^\| `(--[a-z-]+)[^|]*\| *([^|]*?) *\|", page, re.M))
    every = {flag.shown: flag for command in reversed(COMMANDS.values()) for flag in command.flags.values()}
    assert documented.keys() == every.keys()
    assert {name: documented[name] for name in every if every[name].default} == {
        name: flag.default for name, flag in every.items() if flag.default
    }
