"""Conversations on disk, on a real engine. tests/scheduling/test_disk.py has what can befall the folder."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from strata_jax import Result
from strata_jax.conversations.folder import SUBFOLDER
from strata_jax.text import Prompt
from tests.engine.seeing import SPLIT_WITH_A_CACHE, load, picture, prompt_of, seeing_model
from tests.engine.support import SAMPLED, SECOND, assert_varied, bits, forget_conversations, random_ids

REPLY = SAMPLED | {"max_new_tokens": 12, "logprobs": 3}
QUESTION = random_ids(20, seed=1)
SHOWN = picture(2, 5, seed=2)  # before the question, so that every placement also reads a picture
SAVED_TOKENS = 270 + 11  # the first prompt, and its reply but for the last token


def first_turn(picture_seed=0):
    """Its picture lies across the end of the first page."""
    return prompt_of(random_ids(250), picture(3, 4, picture_seed), random_ids(8, seed=2))


class Saved(NamedTuple):
    folder: Path  # with the first turn in it
    reply: list[int]
    next_turn: Prompt
    cold: Result  # the reply to that, read from its start


@pytest.fixture(scope="module")
def model(tiny_model):
    return seeing_model(tiny_model)


def started(model, folder, **options):
    return load(model, reuse=True, reuse_dir=folder, **options)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    written, folder = tmp_path_factory.mktemp("written"), tmp_path_factory.mktemp("saved")
    with started(model, written) as engine:
        reply = engine.generate(first_turn(), **REPLY).tokens
        forget_conversations(engine)  # which first waits for the disk
        shutil.copytree(written, folder, dirs_exist_ok=True)
        next_turn = prompt_of(first_turn(), reply, SHOWN, QUESTION)
        cold = engine.submit(next_turn, scope="another", **REPLY).result
    assert_varied(cold)
    return Saved(folder, reply, next_turn, cold)


@pytest.fixture(scope="module")
def later_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("later")


@pytest.fixture(scope="module")
def later_engine(model, later_folder):
    with started(model, later_folder) as engine:
        yield engine


@pytest.fixture
def restarted(later_engine, later_folder, saved):
    """Another engine than the writer, with nothing in RAM and only the first turn on disk."""
    forget_conversations(later_engine)
    shutil.rmtree(later_folder / SUBFOLDER)
    shutil.copytree(saved.folder, later_folder, dirs_exist_ok=True)
    return later_engine


def assert_restores_beside_another(engine, saved):
    shorter = prompt_of(first_turn(), saved.reply, SHOWN, QUESTION[:-5])
    restored, beside = engine.generate_batch([saved.next_turn, shorter], **REPLY)
    assert (restored.reused_tokens, beside.reused_tokens) == (SAVED_TOKENS, SAVED_TOKENS)
    assert bits(restored) == bits(saved.cold)


def assert_regenerates(engine, saved):
    again = engine.generate(saved.next_turn, **REPLY)
    assert (again.reused_tokens, bits(again)) == (len(saved.next_turn.ids) - 8, bits(saved.cold))


def test_a_restored_conversation_has_the_bits_of_a_cold_one_and_is_saved_on(restarted, saved):
    assert_restores_beside_another(restarted, saved)
    forget_conversations(restarted)
    assert_regenerates(restarted, saved)


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement",
    [{"draft_device": SECOND}, SPLIT_WITH_A_CACHE | {"device_processes": "always", "suffix_draft": 3}],
    ids=["drafter apart", "split with a worker"],
)
def test_placements_read_each_others_conversations(model, restarted, later_folder, saved, placement):
    with started(model, later_folder, **placement) as placed:
        assert_restores_beside_another(placed, saved)
    assert_regenerates(restarted, saved)


def test_a_right_guess_from_another_scope_reuses_nothing(saved):
    assert saved.cold.reused_tokens == 0


def test_another_picture_restores_only_the_text_before_it(restarted, saved):
    other = restarted.generate(prompt_of(first_turn(picture_seed=1), saved.reply, QUESTION), max_new_tokens=1)
    assert other.reused_tokens == 249


def test_a_flipped_byte_gets_the_cold_reply(restarted, later_folder, saved, caplog):
    (page,) = (later_folder / SUBFOLDER).glob("*.page")
    data = bytearray(page.read_bytes())
    data[1000] ^= 1
    page.write_bytes(data)
    damaged = restarted.generate(saved.next_turn, **REPLY)
    assert (damaged.reused_tokens, bits(damaged)) == (0, bits(saved.cold))
    assert f"dropped {page}" in caplog.text


@pytest.mark.slow
def test_a_process_that_exits_without_closing_has_saved_its_last_turn(model, restarted, later_folder, saved):
    script = """
import sys
from tests.engine.test_reuse_dir import REPLY, first_turn, started
engine = started(*sys.argv[1:])
engine.generate(first_turn(), **REPLY)
"""
    shutil.rmtree(later_folder / SUBFOLDER)
    subprocess.run([sys.executable, "-c", script, model, later_folder], cwd=Path(__file__).parents[2], check=True)
    assert_restores_beside_another(restarted, saved)
