"""Conversations on disk, through the scheduler. The stand-in checks each key it reads. Pages have 16 positions."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.conversations.entries import Entries, Store
from strata_jax.conversations.folder import SUBFOLDER, Folder
from strata_jax.options import LoadOptions
from tests.scheduling.stand_in import Session, reply_to
from tests.scheduling.test_scheduler import LONG, OTHER, TITLE, assert_every_page_is_free_or_cached, text

HISTORY = LONG + reply_to(LONG, 9)  # its last snapshot is at 338: 21 full pages, and two positions
NEXT_TURN = HISTORY + TITLE


def started(path, *, limit=1 << 20, identity=b"one model", **options):
    return Session(store=Store(Folder(path, limit), identity), **options)


def reused(session, prompt, **options):
    """Its reply must be right."""
    whole, count, _ = session.run(prompt, 9, **options)
    assert whole == prompt + reply_to(prompt, 9)
    return count


def files(path, pattern="*"):
    return sorted((path / SUBFOLDER).glob(pattern))


@pytest.fixture
def folder(tmp_path):
    """With `HISTORY` in it."""
    assert reused(started(tmp_path / "kept"), LONG) == 0
    return tmp_path / "kept"


def test_a_new_session_goes_on_from_the_reply_or_regenerates_it(folder):
    assert reused(started(folder), NEXT_TURN) == len(HISTORY) - 1
    assert reused(started(folder), LONG) == len(LONG) - 8


@pytest.mark.parametrize("length", [319, 320, 321])
def test_a_snapshot_at_the_edge_of_a_page(tmp_path, length):
    started(tmp_path).run(LONG[:length])
    assert reused(started(tmp_path), LONG[:length] + reply_to(LONG[:length], 1) + TITLE) == length


def test_a_longer_conversation_writes_only_its_new_end(folder):
    before = {file: file.stat().st_ino for file in files(folder)}
    assert len(files(folder, "*.page")) == 21
    reused(started(folder), NEXT_TURN)
    assert {file: file.stat().st_ino for file in before} == before
    assert (len(files(folder, "*.page")), len(files(folder, "*.snapshot"))) == (23, 4)


def test_only_what_ram_lacks_is_read_and_what_is_read_stays_in_ram(folder):
    first, second = started(folder), started(folder)
    reused(first, NEXT_TURN)
    third_turn = reused(second, NEXT_TURN + reply_to(NEXT_TURN, 9) + OTHER[:100]), dict(second.runner.copies)
    assert (third_turn[0], third_turn[1]["fetched"]) == (len(NEXT_TURN) + 8, 24)
    assert reused(first, NEXT_TURN + reply_to(NEXT_TURN, 9) + OTHER[:100]) == len(NEXT_TURN) + 9 + 100 - 8
    assert first.runner.copies["fetched"] == 7  # pages 23 to 29


def test_a_conversation_that_ram_has_lost_comes_back_from_disk(tmp_path):
    session = started(tmp_path, memory=0, frames=33, snapshot_bytes=10)
    for prompt in (LONG, OTHER):
        session.run(prompt, 9)
    assert reused(session, NEXT_TURN) == len(HISTORY) - 1


def test_another_scope_or_model_reuses_nothing(folder):
    assert reused(started(folder), NEXT_TURN, scope="another") == 0
    assert reused(started(folder, identity=b"another model"), NEXT_TURN) == 0


def test_it_is_private_and_leaves_other_files_and_their_folder_alone(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / SUBFOLDER).mkdir(mode=0o755)
    others = [tmp_path / ("0" * 64 + ".page"), tmp_path / SUBFOLDER / "notes.page"]
    for each in others:
        each.write_text("mine")
    started(tmp_path).run(LONG, 9)
    started(tmp_path / "new").run(LONG, 9)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path, tmp_path / SUBFOLDER, tmp_path / "new")]
    assert modes == [0o755, 0o700, 0o700]
    assert {stat.S_IMODE(each.stat().st_mode) for each in files(tmp_path / "new")} == {0o600}
    started(tmp_path, limit=0)
    assert files(tmp_path) == others[1:] and others[0].exists()


def test_the_limit_evicts_earlier_turns_and_then_the_longest_unused(tmp_path):
    texts = [text(330, seed) for seed in range(4)]
    session = started(tmp_path, limit=26_000)  # each text takes about 7,200 bytes
    for prompt in (*texts[:3], texts[0], texts[3]):
        session.run(prompt, 9)
        assert sum(each.stat().st_size for each in files(tmp_path)) <= 26_000
    counts = [reused(started(tmp_path), texts[number]) for number in (3, 0, 1)]
    assert counts == [322, 322, 0]

    session = started(tmp_path / "turns")
    for prompt in (LONG, NEXT_TURN):
        session.run(prompt, 9)
    oldest = sorted(files(tmp_path / "turns"), key=lambda each: each.stat().st_mtime)[:2]
    assert sorted(each.suffixes[0] for each in oldest) == [".322", ".338"]


def test_a_conversation_larger_than_the_limit_evicts_nothing(tmp_path, caplog):
    session = started(tmp_path, limit=8000)
    for prompt in (TITLE, LONG, OTHER):
        session.run(prompt, 9)
    assert caplog.text.count("larger than --reuse-disk") == 1
    assert reused(started(tmp_path), TITLE) == len(TITLE) - 8


def test_every_flipped_byte_and_every_cut_is_noticed_or_harmless(tmp_path):
    folder, name = Folder(tmp_path, 1 << 20), "a" * 64 + ".page"
    parts = {"one": b"12345678", "two": b"abcdefgh"}
    folder.write({name: parts})
    whole = (folder.path / name).read_bytes()

    def read(data):
        (folder.path / name).write_bytes(data)
        return folder.read(name, {"one": 8, "two": 8})

    assert read(whole) == parts
    for place in range(len(whole)):
        assert read(whole[:place]) is None
        for bits in (1, 8, 255):
            assert read(whole[:place] + bytes([whole[place] ^ bits]) + whole[place + 1 :]) in (None, parts)


def flip_a_key(file):
    data = bytearray(file.read_bytes())
    data[40] ^= 1
    file.write_bytes(data)


def replace_by_another(file):
    shutil.copy(next(each for each in file.parent.glob("*" + file.suffix) if each != file), file)


@pytest.mark.parametrize("pattern", ["*.page", "*.338.snapshot"])
@pytest.mark.parametrize("damage", [flip_a_key, replace_by_another, lambda file: os.truncate(file, 100)])
def test_a_damaged_file_is_read_again_from_the_prompt_and_then_replaced(folder, pattern, damage, caplog):
    damage(files(folder, pattern)[0])
    assert reused(started(folder), NEXT_TURN) == 0
    assert "is damaged" in caplog.text
    assert reused(started(folder), NEXT_TURN) == len(NEXT_TURN) - 8


def test_a_file_that_another_server_evicts_at_the_last_moment(folder):
    session = started(folder)
    request = session.submit(NEXT_TURN, 9)
    files(folder, "*.page")[0].unlink()
    session.finish()
    assert (request.result.tokens, request.result.reused_tokens) == (reply_to(NEXT_TURN, 9), 0)


def test_a_full_disk_turns_saving_off_with_one_warning_and_reading_goes_on(folder, caplog):
    session, before = started(folder), files(folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        counts = [reused(session, prompt) for prompt in (OTHER, TITLE, NEXT_TURN)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert counts == [0, 0, len(HISTORY) - 1]
    assert [each.levelname for each in caplog.records] == ["WARNING"] and "no longer saved" in caplog.text
    assert files(folder) == before


@pytest.mark.parametrize("method", ["read", "write"])
def test_a_disk_that_hangs_holds_up_no_other_request(folder, monkeypatch, method):
    session, released, real = started(folder, slots=2), threading.Event(), getattr(Folder, method)
    monkeypatch.setattr(Folder, method, lambda *arguments: released.wait() and real(*arguments))
    from_disk, other = session.submit(NEXT_TURN, 9), session.submit(OTHER, 50)
    unhindered = [other, from_disk] if method == "write" else [other]
    deadline = time.monotonic() + 60
    while not all(each.done for each in unhindered) and time.monotonic() < deadline:
        session.turn()
    finished = [each for each in (other, from_disk) if each.done]
    released.set()
    assert finished == unhindered
    session.finish()
    assert (from_disk.result.tokens, other.result.tokens) == (reply_to(NEXT_TURN, 9), reply_to(OTHER, 50))


def test_snapshots_that_wait_for_the_disk_leave_ram_when_they_are_evicted(tmp_path):
    session = started(tmp_path, memory=0, snapshot_bytes=10)
    session.disk.saver.writer_is_free.clear()
    whole, states = LONG, []
    for seed in range(6):
        request = session.submit(whole + text(20, seed), 9)
        while not request.done:
            states += [weakref.ref(room) for _, room in session.turn().snapshots]
        whole = request.tokens
    states += [weakref.ref(room) for _, room in session.turn().snapshots]
    assert len(states) >= 12
    assert sum(each() is not None for each in states) == 2  # the ends of the last prompt and of its reply
    session.disk.saver.writer_is_free.set()
    session.finish()
    assert reused(started(tmp_path), whole + TITLE) == len(whole) - 1


def test_a_page_is_named_a_few_times_however_long_the_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(Entries, "page_name", mock.create_autospec(Entries.page_name, side_effect=Entries.page_name))
    started(tmp_path, frames=128).run(text(100 * 16 + 9, seed=0))
    assert len(files(tmp_path, "*.page")) == 100
    assert Entries.page_name.call_count <= 3 * 100


def test_a_page_that_waits_for_the_disk_is_not_written_over_by_another_text(tmp_path):
    session = started(tmp_path)
    beginning = session.run(LONG[:99])[0]  # its snapshot is in page 6
    session.disk.saver.writer_is_free.clear()
    cancelled = session.submit(beginning + OTHER, 9)
    session.turn()
    cancelled.cancelled = True
    other = session.submit(beginning + TITLE, 9)
    while not other.done:
        session.turn()
    session.disk.saver.writer_is_free.set()
    session.finish()
    assert [reused(started(tmp_path), beginning + OTHER) for _ in range(2)] == [99, 100 + 330 - 8]


def converse(session, seed, turns):
    """Long, branching and cancelled requests over a few texts. Returns the tokens reused."""
    rng, texts, requests = np.random.default_rng(seed), [[]], []
    for _ in range(turns):
        if len(session.scheduler.requests) <= session.limits.slots and rng.random() < 0.2:
            old = texts[rng.integers(-min(5, len(texts)), 0)]
            kept = old if rng.random() < 0.6 else old[: rng.integers(len(old) + 1)]
            prompt, count = kept[:300] + text(59, rng.integers(3)), int(rng.choice([1, 20, 140]))
            requests.append(session.submit(prompt, count))
            texts.append(prompt + reply_to(prompt, count))
        if session.scheduler.requests and rng.random() < 0.01:
            rng.choice(session.scheduler.requests).cancelled = True
        session.turn()
    session.finish()
    for request, whole in zip(requests, texts[1:], strict=True):
        assert request.finished.error is None
        assert request.tokens == (whole[: len(request.tokens)] if request.cancelled else whole)
    assert_every_page_is_free_or_cached(session)
    return sum(each.result.reused_tokens for each in requests)


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_requests_over_restarts_and_evictions(tmp_path, seed):
    options = {"slots": 1 + seed % 3, "frames": 33, "idle_frames": 8, "memory": 30 * (seed % 2), "snapshot_bytes": 2}
    for _ in range(2):
        assert converse(started(tmp_path, limit=(60_000, 1 << 20)[seed < 3], **options), seed, 300)


SERVER = """
import itertools, sys
from tests.scheduling.test_disk import converse, started
print(flush=True)
for seed in itertools.cycle(range(3)):
    converse(started(sys.argv[1], limit=100_000, slots=2), seed, 100)
"""


def test_two_servers_share_a_folder_and_are_killed_while_they_save(tmp_path):
    for seed, seconds in enumerate(np.random.default_rng(0).uniform(0.05, 0.3, 3)):
        command = [sys.executable, "-c", SERVER, tmp_path]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()
                converse(started(tmp_path, limit=100_000), seed, 100)
                time.sleep(seconds)
            finally:
                server.kill()
        assert server.returncode == -signal.SIGKILL  # and not from a wrong reply
        assert converse(started(tmp_path, limit=100_000, slots=2), seed, 100)


def test_a_partial_file_is_removed_once_its_writer_must_be_gone(folder):
    old, new = (folder / SUBFOLDER / f"{'a' * 64}.page.{each}.partial" for each in ("old", "new"))
    old.touch(), new.touch()
    os.utime(old, (0, 0))
    started(folder)
    assert files(folder, "*.partial") == [new]


def test_flags_that_would_do_nothing_and_a_file_as_the_folder_are_refused(tmp_path):
    with pytest.raises(StrataError, match="--reuse-disk needs a folder"):
        LoadOptions.of(reuse_disk="1GiB")
    with pytest.raises(StrataError, match="cannot go with --noreuse"):
        LoadOptions.of(reuse_dir=tmp_path, reuse=False)
    (tmp_path / "file").touch()
    with pytest.raises(StrataError, match=r"--reuse-dir .*file: File exists"):
        Folder(tmp_path / "file", "auto")
