import logging
import runpy

import pytest
from absl.testing import flagsaver

from strata_jax import StrataError
from strata_jax.runners import texts
from strata_jax.runners.runner import make_folder, markdown_table


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("strata_jax placement-test", "--model m.gguf --draft-device 1", "unknown flag --draft-device"),
        ("experiments.split_mtp_batch_parity", "", "give --model"),
        ("experiments.cache_curve", "--model m.gguf --kv fp7", "must be one of f32, bf16, int8"),
        ("experiments.spec_sweep", "--model m.gguf --min-ps 0,2", "from 0 and up to 1"),
        ("experiments.quant_quality", "--model ./m.gguf", "no such file"),
        ("strata_jax check", "--model owner/model", "llama.cpp needs a GGUF"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_mistake_is_one_line_and_status_2(name, words, message, tmp_path, monkeypatch, capsys, caplog):
    module, *command = name.split()
    monkeypatch.setattr("sys.argv", [module, *command, "--out", str(tmp_path), *words.split()])
    caplog.set_level(logging.INFO, "strata_jax")  # as a runner does; this undoes it afterwards
    with flagsaver.flagsaver(), pytest.raises(SystemExit) as ended:
        runpy.run_module(module, run_name="__main__")
    [line] = capsys.readouterr().err.splitlines()
    assert ended.value.code == 2 and message in line


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b" \n", "is empty"), (b"\xff", "not valid UTF-8")]
)
def test_a_text_that_cannot_be_used_is_refused(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(StrataError, match=message):
        texts.chats(str(tmp_path / "text"))


def test_a_file_cannot_be_the_results_folder(text):
    with pytest.raises(StrataError, match="cannot make the folder"):
        make_folder(text)


def test_a_cell_cannot_break_its_table():
    assert markdown_table(["a", "b"], [["x|y", "two\nlines"]]) == "| a | b |\n|---|---|\n| x\\|y | two lines |"
