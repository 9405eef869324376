"""The flags of `python -m experiments.NAME`. tests/experiments checks what the runners measure."""

import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from strata_jax.checkpoint import open_checkpoint
from tests.released.forked import run_module
from tests.released.options import LOADING

RUNNERS = tomllib.loads(Path(__file__).with_name("runners.toml").read_text())
BENCH_CASES = {
    *("step", "round", "draft", "draft-by-step", "trace-step", "trace-round", "disk", "cache"),
    *("small-card", "longest", "batch", "batch-mtp", "turn", "hash"),
}


def described_flags(name):
    listing = ElementTree.fromstring(run_module(f"experiments.{name}", "--helpxml").out)
    return {flag.findtext("name"): flag for flag in listing.iter("flag")}


@pytest.mark.parametrize("name", RUNNERS)
def test_flags_and_defaults(name):
    runner, described = RUNNERS[name], described_flags(name)
    assert described.keys() >= {*runner["flags"], *runner["flags_without_default"]}
    defaults = {flag: described[flag].findtext("default").lower() for flag in runner["flags"]}
    assert defaults == {flag: str(default).lower() for flag, default in runner["flags"].items()}


@pytest.mark.parametrize("name", [name for name, runner in RUNNERS.items() if "loading_flags_except" in runner])
def test_loading_flags_in_both_spellings(name, tmp_path):
    examples = {flag: LOADING[flag].example for flag in LOADING.keys() - RUNNERS[name]["loading_flags_except"]}
    examples = examples | RUNNERS[name]["flags"]
    words = [f"--{written}={value}" for flag, value in examples.items() for written in (flag, flag.replace("_", "-"))]
    outcome = run_module(f"experiments.{name}", "--model=absent.gguf", f"--out={tmp_path}", *words, "--only_check_args")
    assert (outcome.status, outcome.err) == (0, "")


def test_a_mistake_exits_with_2(tmp_path):
    outcome = run_module("experiments.cache_curve", "--model", tmp_path / "absent.gguf", "--out", tmp_path)
    assert outcome.status == 2
    assert "absent.gguf" in outcome.err


def test_the_cases_of_bench():
    offered = described_flags("bench")["cases"].findtext("meaning")
    assert {word.strip(",.") for word in offered.split()} >= BENCH_CASES


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-qwen35moe", "tiny-qwen4exp"])
def test_synth_gguf_writes_a_model(preset, tmp_path):
    outcome = run_module("experiments.synth_gguf", preset, tmp_path / "random.gguf", "--set", "layers=2", "--mtp=none")
    assert outcome.status == 0
    checkpoint = open_checkpoint(tmp_path / "random.gguf")
    assert (checkpoint.config.architecture, checkpoint.config.layers) == (preset.removeprefix("tiny-"), 2)
    assert checkpoint.draft is None
