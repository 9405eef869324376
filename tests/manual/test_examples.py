"""Runs the manual's commands and Python, with a tiny random model in place of each real one."""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import re
import runpy
import shlex
import threading
import tomllib
from collections.abc import Callable
from typing import NamedTuple

import pytest
from absl import flags as absl_flags

from strata_jax import Engine
from strata_jax.cli import dispatch
from strata_jax.cli.commands import COMMANDS, RUNNERS
from strata_jax.cli.main import main
from strata_jax.runners import train_draft_head
from strata_jax.runners.command_line import Command
from strata_jax.server.running import Server
from tests.checkpoint.files import SMALL
from tests.experiments import models as runners
from tests.manual.blocks import BLOCKS, ROOT, commands_in
from tests.server import models as served
from tests.server.support import Site, client_for, eventually, serving
from tests.text.picture_files import noise

NEEDS_A_GPU = "needs a GPU"
ONLY_PARSED = {  # by beginning, with the reason
    "strata-jax bench": NEEDS_A_GPU,
    "python -m experiments.bench_kernels": NEEDS_A_GPU,
    "python -m experiments.long_conversation": NEEDS_A_GPU,
    "python -m experiments.profile_round": NEEDS_A_GPU,
    "python -m experiments.agent_sessions": "needs the agents' programs",
    "python -m experiments.restart": "judges by time",
    "python -m experiments.screenshot": "judges by time",
    "python -m experiments.server_scaling": "judges by time",
    "python -m experiments.soak": "judges by time",
    "python -m experiments.start_time": "judges by time",
    "python -m experiments.draft_coverage": "needs a large vocabulary",
    "strata-jax check": "needs llama.cpp",
    "scripts/": "installs packages",
}
NOT_CHECKED = {
    "pip install": "is not ours",
    "python train.py": "tests/model/test_meshes.py runs it",
    "strata-jax train-head '|'": "is a list of names",
}
PYTHON_ELSEWHERE = {"research.md": "tests/model/test_research_page.py and test_meshes.py run it"}

MODEL = re.compile(r"\bM\b|(PACK|MODEL)\.gguf|HuggingFaceTB/[\w.-]+|(unsloth|ISTA-DASLab)/[\w.:-]+")
MADE_SMALL = {
    "--layer-split 24": "--layer-split 2",
    "layers.15.": "layers.1.",
    "--set layers=4": "--set layers=4,experts=8,vocab=2048",
    "tiny-qwen35moe tiny.gguf": "tiny-qwen35moe tiny.gguf --f32 --mtp=none --set "
    + ",".join(f"{name}={size}" for name, size in (SMALL | {"vocab": 1024}).items()),
}

EXAMPLES = list(dict.fromkeys(filter(None, map(commands_in, BLOCKS))))  # each has the commands of one block
COMMAND_LINES = [line for line in dict.fromkeys(sum(EXAMPLES, ())) if not line.startswith(tuple(NOT_CHECKED))]
RUNNABLE = [tuple(line for line in each if not line.startswith((*ONLY_PARSED, *NOT_CHECKED))) for each in EXAMPLES]
PYTHON_PAGES = sorted({block.page for block in BLOCKS if block.language == "python"} - PYTHON_ELSEWHERE.keys())


class ShortRun(NamedTuple):
    """Each model goes with the shape that other tests give it, so that few programs are compiled for the manual."""

    flags: str = ""
    model: Callable = runners.moe_model
    prints: str = ""


AS_SERVED, AS_IN_RUNNERS = " ".join(served.SHAPE_FLAGS), " ".join(runners.SHAPE_FLAGS)
dense_model = functools.partial(runners.model_to_train_for, preset="tiny-qwen3")
SHORT_RUNS = {  # by beginning, and the first match counts
    "strata-jax generate --model PACK.gguf --image": ShortRun(f"{AS_SERVED} --max-new=4", served.seeing_model),
    "strata-jax generate": ShortRun(f"{AS_IN_RUNNERS} --max-new=4"),
    "strata-jax chat": ShortRun(f"{AS_IN_RUNNERS} --max-new=4"),
    "strata-jax serve": ShortRun(f"{AS_SERVED} --port=0", served.random_model),
    "strata-jax placement-test": ShortRun(
        f"{AS_IN_RUNNERS} --variants=V0 --prompt-tokens=8 --max-new=8 --repeats=1 --nofresh-processes"
    ),
    "strata-jax train-head": ShortRun(
        "--conversations=2 --length=96 --steps=2 --batch=1 --sequence=32 --draft-vocab-size=64", dense_model
    ),
    "python -m experiments.lora_step": ShortRun("--tokens=16 --steps=2 --rank=2", dense_model),
    "python -m experiments.agent_workload": ShortRun(
        "--max-context=2048 --prefill=96 --spec=1 --turns=10 --scale=0.02", prints="drops reasoning"
    ),
}
PAGE_MODELS = {
    "pictures.md": (served.seeing_model, served.SHAPE),
    "python.md": (served.scripted_model, served.SHAPE),  # an example sets no limit, and this model's reply ends soon
    "README.md": (served.scripted_model, served.SHAPE),
}


def words_of(line):
    """A last "..." stands for a prompt."""
    return shlex.split(re.sub(r"(?<!--prompt) \.\.\.$", " --prompt Hello", line))


def run_module(name, words, monkeypatch, **replaced):
    """As `python -m`, but in this process. Gives the exit status."""
    statuses, before = [], set(absl_flags.FLAGS)
    monkeypatch.setattr(
        Command, "run_as_script", lambda it: statuses.append(dataclasses.replace(it, **replaced).run(words))
    )
    try:
        runpy.run_path(str(ROOT / f"{name.replace('.', '/')}.py"), run_name="__main__")
    finally:
        for flag in set(absl_flags.FLAGS) - before:
            delattr(absl_flags.FLAGS, flag)
    [status] = statuses
    return status


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_commands_flags_exist(line, monkeypatch):
    def nothing(_):
        return None

    match words_of(line):
        case ["strata-jax", name, *words] if name in COMMANDS:
            dispatch._parse(name, words)
        case ["strata-jax", name, *words]:
            command = importlib.import_module(f"strata_jax.runners.{RUNNERS[name].module}").COMMAND
            assert dataclasses.replace(command, main=nothing).run(words) == 0
        case ["python", "-m", name, *words]:
            assert run_module(name, words, monkeypatch, main=nothing) == 0
        case ["scripts/offline-compile", *words]:
            assert run_module("experiments.offline_compile", words, monkeypatch, main=nothing) == 0
        case [script, *_]:
            assert os.access(ROOT / script, os.X_OK)


def test_the_listed_exceptions_are_in_the_manual_and_its_settings_are_well_formed():
    lines = sum(EXAMPLES, ())
    assert [each for each in ONLY_PARSED | NOT_CHECKED if not any(line.startswith(each) for line in lines)] == []
    for language, read in {"json": json.loads, "toml": tomllib.loads}.items():
        assert [read(block.text) for block in BLOCKS if block.language == language]


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """It has the files which examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    noise(0).save("screenshot.png")
    return tmp_path


def with_tiny_model(example, model):
    for large, small in MADE_SMALL.items():
        example = example.replace(large, small)
    return MODEL.sub(str(model), example)


@pytest.mark.slow
@pytest.mark.parametrize("lines", dict.fromkeys(filter(None, RUNNABLE)), ids=lambda lines: lines[-1])
def test_a_blocks_commands_run(lines, tiny_model, users_folder, monkeypatch, capsys):
    def serve_one_request(server, listener, serve_on=Server.serve_on):
        thread = threading.Thread(target=serve_on, args=[server, listener], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            with client_for(port := listener.getsockname()[1]) as client:
                assert Site(None, server, port, client).chat(max_tokens=2).usage.completion_tokens
        finally:
            server.should_exit = True
            thread.join()

    monkeypatch.setattr(Server, "serve_on", serve_one_request)
    monkeypatch.setattr("strata_jax.cli.chat._lines", lambda: ["Hello"])
    (users_folder / "held-out.txt").write_text("Why?")
    monkeypatch.setattr(train_draft_head, "HELD_OUT", users_folder / "held-out.txt")
    # lora_step turns the cache off, to time the compiler.
    monkeypatch.setattr("strata_jax.engine.load_model.use_compilation_cache", lambda _: None)
    for line in lines:
        short = next((run for beginning, run in SHORT_RUNS.items() if line.startswith(beginning)), ShortRun())
        match words_of(with_tiny_model(line, short.model(tiny_model))) + short.flags.split():
            case ["strata-jax", *words]:
                assert main(words) == 0, line
            case words:
                assert run_module(words[2], words[3:], monkeypatch) == 0, line
        if short.prints:
            assert short.prints in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", PYTHON_PAGES)
def test_a_pages_python_runs(page, tiny_model, users_folder, monkeypatch):
    """In order, as later examples use the names and the engine of earlier ones."""
    code = "\n".join(block.text for block in BLOCKS if (block.page, block.language) == (page, "python"))
    make_model, shape = PAGE_MODELS.get(page, (runners.moe_model, runners.SHAPE))
    model = make_model(tiny_model)
    code = with_tiny_model(code, model)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:

        def load(model, load=Engine.load, **options):
            return stack.enter_context(load(model, **options | shape))

        monkeypatch.setattr(Engine, "load", load)
        if "127.0.0.1:8080" in code:
            site = stack.enter_context(serving(load(model), {"max_new_tokens": 4}))
            code = code.replace("127.0.0.1:8080", f"127.0.0.1:{site.port}")
        exec(compile(code.replace("\nengine.close()\n", "\n"), page, "exec"), {"__name__": "__main__"})
