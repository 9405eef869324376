"""No output replaces an input or a file of another kind, and one that is replaced keeps its mode."""

import os
import shutil
import stat

import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.adapter import CONFIG, WEIGHTS, write_adapter
from strata_jax.checkpoint.sidecar import OWN_HEAD, PACKAGED_HEADS
from strata_jax.files import OWN_FILE, atomic_path, check_output, write_text
from strata_jax.placement.expert_profile import write_profile
from strata_jax.runners import runner
from strata_jax.runners.synth_gguf import generate
from tests.checkpoint.files import GOLDEN, SMALL, save_gguf


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate --prompt-ids 1 --save-expert-profile m.gguf", "m.gguf, which is not an expert profile"),
        ("chat --save-expert-profile link", "link, which is not an expert profile"),
        ("serve --port 0 --save-expert-profile config.json", "config.json, which is not an expert profile"),
        ("chat --save-expert-profile pipe", "not a file"),
        ("bench --out link", "link, which is also an input"),
        ("bench --out config.json", "config.json, which is not a runner's report"),
        ("check --out notes", "report.md, which is not a runner's report"),
        ("check --out earlier --text earlier/report.md", "report.md, which is also an input"),
        ("placement-test --out notes", "report.md, which is not a runner's report"),
        ("train-head --work work --out link", "link, which is also an input"),
        ("train-head --work work --out other.gguf", "other.gguf, which is not a draft head that strata-jax wrote"),
    ],
)
def test_a_command_refuses_before_its_work(run, tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("m.gguf", "other.gguf"):
        shutil.copy(GOLDEN / "converted-qwen3moe.gguf", name)
    os.symlink("m.gguf", "link")
    os.mkfifo("pipe")
    (tmp_path / "config.json").write_text('{"format": "mine", "versions": {}}')
    (runner.make_folder("notes") / "report.md").write_text("# My thesis\n")
    (runner.make_folder("earlier") / "report.md").write_text("# Check\n\nMade by commit 1234567.\n")
    before = contents(tmp_path)
    status, _, err = run(*line.split(), "--model", "m.gguf")
    assert (status, cause in err, contents(tmp_path) == before) == (2, True, True), err


def save_adapter(path):
    model = open_checkpoint(GOLDEN / "hf-qwen35", lora=GOLDEN / "peft-qwen35")
    write_adapter(path.parent, model, model.adapter, "base")


WRITERS = {
    "profile.json": lambda path: write_profile(path, np.eye(2, dtype=int), []),
    "report.md": lambda path: runner.publish(path.parent, "# Title"),
    "figures.json": lambda path: runner.write_json(path, {"speed": 1}),
    "plot.png": lambda path: runner.save_figure(runner.new_figure(1, 1), path),
    "m.gguf": lambda path: generate("tiny-qwen3", path, f32=True, overrides=SMALL),
    "m-00002-of-00002.gguf": lambda path: generate("tiny-qwen3", path.parent / "m.gguf", shards=2),
    CONFIG: save_adapter,
    WEIGHTS: save_adapter,
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_output_replaces_its_own_kind_alone(tmp_path, name):
    path, write = tmp_path / name, WRITERS[name]
    save_gguf(path, {"general.architecture": "qwen3", "general.name": "Trained"}, {"output.weight": np.eye(2)})
    before = contents(tmp_path)
    with pytest.raises(StrataError, match=f"will not replace .*{name}"):
        write(path)
    assert contents(tmp_path) == before
    path.write_bytes(b"")  # as mktemp leaves one
    for mode in (0o600, 0o664):
        path.chmod(mode)
        old = path.stat()
        write(path)
        new = path.stat()
        assert (stat.S_IMODE(new.st_mode), new.st_size > 0, new.st_ino != old.st_ino) == (mode, True, True)


def test_a_released_head_may_be_trained_again(tmp_path):
    head = shutil.copy(next(PACKAGED_HEADS.glob("*.gguf")), tmp_path)
    check_output(head, OWN_HEAD)


def test_a_write_that_fails_leaves_the_old_file_and_shows_nobody_the_new(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(StrataError, match=r"cannot write .*file: No space"), atomic_path(path, OWN_FILE) as temporary:
        temporary.write_text("half")
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
        raise OSError(28, "No space left on device")
    assert contents(tmp_path) == {path: b"old"}


def test_a_file_is_written_through_its_link(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_text(tmp_path / "link", "new", OWN_FILE)
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "target").read_text()) == (True, "new")
