"""What `serve` does before it listens."""

import os
import signal
import subprocess
import sys

import pytest

from strata_jax import Engine
from strata_jax.cli.main import main
from strata_jax.server.running import Server
from tests.server.models import SHAPE_FLAGS, scripted_model
from tests.server.support import HELLO, eventually


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_loading_ends_it_with_0(monkeypatch, sent):
    monkeypatch.setattr(Engine, "load", lambda *_, **__: os.kill(os.getpid(), sent))
    assert main(["serve", "--model=any", "--port=0"]) == 0


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("module", ["absl", "jax"])
def test_so_does_one_during_the_first_imports(sent, module):
    hook = (
        f"lambda event, details: event == 'import' and details[0] == {module!r} and os.kill(os.getpid(), {int(sent)})"
    )
    start = f"import os, sys; sys.addaudithook({hook}); import strata_jax.__main__"
    ended = subprocess.run(
        [sys.executable, "-c", start, "serve", "--model=absent.gguf", "--port=0"], capture_output=True
    )
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_so_does_one_that_comes_where_python_drops_exceptions(monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def load(*_, **__):
        Garbage()
        eventually(lambda: False)

    monkeypatch.setattr(Engine, "load", load)
    assert main(["serve", "--model=any", "--port=0"]) == 0


def test_another_template_and_its_variables(tiny_model, tmp_path, monkeypatch):
    def start(_, engine, options, sampling, variables):
        prompts.append(engine.template.render(HELLO, **variables))
        raise KeyboardInterrupt

    prompts = []
    monkeypatch.setattr(Server, "__init__", start)
    (tmp_path / "t.jinja").write_text("{{ mood }}: {{ messages[0].content }}")
    flags = [f"--chat-template={tmp_path / 't.jinja'}", '--template-variables={"mood": "calm"}']
    main(["serve", f"--model={scripted_model(tiny_model)}", "--port=0", *SHAPE_FLAGS, *flags])
    assert prompts == ["calm: hello"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--chat-template=absent.jinja", "absent.jinja"),
        ("--template-variables={", "not valid JSON"),
        ("--template-variables=[]", "JSON object"),
        ('--template-variables={"tools": 1}', "cannot set tools"),
    ],
)
def test_a_bad_template_flag_is_refused_before_loading(capsys, flag, cause):
    assert main(["serve", "--model=absent.gguf", "--port=0", flag]) == 2
    assert cause in capsys.readouterr().err


def test_a_full_standard_output_is_one_message():
    with open("/dev/full", "w") as full:
        ended = subprocess.run([sys.executable, "-m", "strata_jax", "--help"], stdout=full, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (2, b"strata-jax: cannot write the output: No space left on device\n")


def test_two_slots_unless_told_otherwise(monkeypatch):
    def load(_, **options):
        batches.append(int(options["batch"]))
        raise KeyboardInterrupt

    batches = []
    monkeypatch.setattr(Engine, "load", load)
    for flags in ([], ["--batch=1"]):
        main(["serve", "--model=any", "--port=0", *flags])
    assert batches == [2, 1]
