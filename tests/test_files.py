"""Paths as users write them, and a compilation cache after a full disk."""

import os
import subprocess
import sys
import zlib

import pytest
import zstandard

from strata_jax import Engine, StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.compilation_cache import drop_damaged_entries
from strata_jax.files import OWN_FILE, write_text
from strata_jax.text import read_prompt_file
from tests.checkpoint.files import GOLDEN


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not os.listdir(tmp_path / "work")


def test_a_tilde_is_the_home_folder_in_every_path(home):
    (home / "m.gguf").symlink_to(GOLDEN / "converted-qwen3next.gguf")
    write_text("~/ids", "5, 3", OWN_FILE)
    assert (home / "ids").read_text() == read_prompt_file("~/ids") == "5, 3"
    assert open_checkpoint("~/m.gguf", mtp="~/m.gguf", draft_vocab="~/ids").draft.token_map.tolist() == [5, 3]
    with pytest.raises(StrataError, match="not an expert profile"):  # so it was found
        Engine.load("~/m.gguf", expert_profile="~/ids")
    with Engine.load("~/m.gguf", mtp="none") as engine, engine.profile("~/trace"):
        pass
    assert list((home / "trace").rglob("*.xplane.pb"))


def test_a_python_without_memfd_create_reads_rows(tiny_model):
    script = """
import os, sys
vars(os).pop("memfd_create", None)
from strata_jax.checkpoint import open_checkpoint
table = open_checkpoint(sys.argv[1]).tensors["token_embd"]
assert (table.take([5, 3]) == table.read()[[5, 3]]).all()
"""
    subprocess.run([sys.executable, "-c", script, tiny_model("tiny-qwen35moe")], check=True)


def test_a_cut_off_program_is_replaced_once(tmp_path):
    script = f"""
import jax
from strata_jax.compilation_cache import drop_damaged_entries
drop_damaged_entries({str(tmp_path)!r})
for power in (2, 3):
    jax.jit(lambda x: x**power)(1.5)
"""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}

    def start():
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stderr

    start()
    cut, kept = tmp_path.glob("*lambda*-cache")
    whole, written = cut.stat().st_size, kept.stat().st_mtime_ns
    os.truncate(cut, whole // 2)
    assert b"was cut off" in start()
    assert (cut.stat().st_size > 0.9 * whole, kept.stat().st_mtime_ns) == (True, written)
    assert b"cache" not in start()


def test_a_program_that_another_environment_compressed_its_own_way_is_kept(tmp_path):
    whole = {"zlib-cache": zlib.compress(b"program"), "zstandard-cache": zstandard.compress(b"program")}
    for name, data in (whole | {"empty-cache": b"", "zeros-cache": bytes(9)}).items():
        (tmp_path / name).write_bytes(data)
        os.utime(tmp_path / name, (0, 0))  # so that nobody can still be writing it
    drop_damaged_entries(tmp_path)
    assert {each.name for each in tmp_path.glob("*-cache")} == set(whole)


def test_checking_a_cache_that_is_not_there_yet_makes_nothing(tmp_path):
    drop_damaged_entries(tmp_path / "new")
    assert list(tmp_path.iterdir()) == []
