import contextlib
import json
import subprocess
from pathlib import Path

import jax
import pytest

from strata_jax import StrataError
from strata_jax.cli import flags
from strata_jax.cli.commands import COMMANDS, RUNNERS
from strata_jax.runners import bench


def parsed(*words):
    return flags.parse(list(map(str, words)), COMMANDS["generate"].flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("--max-new=3\n--main_device=1\n", {"max_new_tokens": "3", "main_device": "1"}),
        ("# a comment\r\n\r\n  --max_new 3  \r\n--no-reuse\r\n", {"max_new_tokens": "3", "reuse": False}),
        ("--max-new\n3\n--seed = -1", {"max_new_tokens": "3", "seed": "-1"}),
        ("--prompt Où est #1? It's a=b", {"prompt": "Où est #1? It's a=b"}),
        ('--system=" Be --terse"\n--prompt="a" or "b"', {"system": " Be --terse", "prompt": '"a" or "b"'}),
        ("--stop=a\n--stop 'b'", {"stop": ["a", "b"]}),
        (
            "--system=Be brief \\\n  --raw \\\n  --prompt 'a \\' \\\n",
            {"system": "Be brief", "raw": True, "prompt": "a \\"},
        ),
        (
            '--system \\\n"Be --terse" # as agreed\n--profile=C:\\traces\\',
            {"system": "Be --terse", "profile": "C:\\traces\\"},
        ),
        ("--stop=--end\n--prompt=wait -- or not", {"stop": ["--end"], "prompt": "wait -- or not"}),
    ],
)
def test_a_flagfile_as_people_type_it(text, given, encoding, tmp_path):
    (tmp_path / "flags").write_bytes(text.encode(encoding))
    assert parsed("--flagfile", tmp_path / "flags") == given


def test_the_last_value_wins_through_nested_flagfiles(tmp_path):
    (tmp_path / "inner").write_text("--seed=1\n--spec=2\n--top-k=3")
    (tmp_path / "outer").write_text(f"--flagfile={tmp_path / 'inner'}\n--spec=4")
    given = parsed("--top-k=9", f"--flagfile={tmp_path / 'outer'}", "--seed=5")
    assert given == {"seed": "5", "spec": "4", "top_k": "3"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the flagfile flags"),
        ("--flagfile=flags", "includes itself"),
        ("--seed=1\n--prompt hello --raw", "line 2 of the flagfile flags has several flags"),
        ("--system=Be brief --raw", "line 1 of the flagfile flags has several flags"),
        ('--system="Be brief" --prompt="hi"', "several flags"),
        ("--system\nBe brief --raw", "line 2 .* several flags"),
        ("--system=Be brief  # as agreed", "seems to end in a comment"),
        ("--max-new-tokens=3", "unknown flag --max-new-tokens; did you mean --max-new"),
        ("--max-neww=3", "did you mean --max-new"),
    ],
)
def test_a_bad_flagfile_is_refused(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if text is not None:
        Path("flags").write_text(text)
    with pytest.raises(StrataError, match=message):
        parsed("--flagfile", "flags")


@pytest.mark.parametrize("command", [*COMMANDS, *RUNNERS])
def test_every_command_reads_a_flagfile(run, command, tmp_path):
    (tmp_path / "flags").write_text("--nonsense=1")
    status, _, err = run(command, "--flagfile", tmp_path / "flags")
    assert status == 2 and "nonsense" in err
    status, out, _ = run(command, "--help")
    assert status == 0 and "--flagfile" in out and f"strata-jax {command} " in out


def test_a_report_states_what_made_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "load", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(bench, "run_cases", lambda *_: [("hash", {})])
    (tmp_path / "flags").write_text(f"--model={tmp_path / 'm.gguf'}\n--cases hash\n--load=mtp={tmp_path / 'head.gguf'}")
    status, out, _ = run("bench", "--flagfile", tmp_path / "flags", "--out", tmp_path / "bench.json")
    report = json.loads((tmp_path / "bench.json").read_text())
    given = {"model": "m.gguf", "cases": ["hash"], "load": ["mtp=head.gguf"], "out": "bench.json"}
    given |= {"repeats": 3, "prompt_tokens": 4096}  # defaults
    assert (status, report["flags"], report["versions"]["jax"]) == (0, given, jax.__version__)
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert (head.stdout[:7] or "unknown") in report["commit"]
    assert report["commit"] in out and "--cases=hash" in out
