"""The scheduler, its pages and its snapshots. Pages have 16 positions here."""

import collections
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from strata_jax.conversations.pages import Keys
from strata_jax.text.pictures import Picture, PlacedPicture
from tests.scheduling.stand_in import Session, reply_to


def text(length, seed=0):
    return np.random.default_rng(seed).integers(997, size=length).tolist()


LONG, OTHER, TITLE = text(330), text(330, seed=1), text(30, seed=2)  # with a token of reply, 21 pages; and 2


def assert_every_page_is_free_or_cached(session):
    pool, snapshots = session.scheduler.pool, session.scheduler.prefix_cache._snapshots
    holders = collections.Counter(page for each in snapshots for page in each.pages)
    assert all((page.holders, page.pins, page.has_writer) == (count, 0, False) for page, count in holders.items())
    assert {*pool.idle, *pool.in_ram} == set(holders)
    assert session.runner.frames_in_use == {page.frame for page in pool.idle}
    assert pool.room == pool.frames


def test_conversations_that_take_turns_copy_nothing():
    session = Session()
    histories = [session.run(prompt, 9)[0] for prompt in (LONG, OTHER)]
    for history in histories:
        assert session.run(history + TITLE, 9)[1:] == (len(history) - 1, {})


def test_context_that_is_not_in_use_takes_no_frame():
    session = Session()
    request = session.submit(TITLE, 900)
    session.turn()
    assert len(session.runner.frames_in_use) == 7  # 30 tokens, a reach of 32, and three pages ahead
    request.cancelled = True
    session.finish()
    assert len(session.runner.frames_in_use) == 2  # for its snapshot after 22 tokens


def test_branches_share_whole_pages_and_clone_only_the_one_in_which_they_part():
    session = Session(slots=2)
    history = session.run(LONG, 9)[0]
    session.runner.copies.clear()
    branches = [session.submit(history + text(20, seed), 5) for seed in (3, 4)]
    session.turn()
    assert branches[0].pages[:21] == branches[1].pages[:21] and branches[0].pages[21] is not branches[1].pages[21]
    session.finish()
    assert session.runner.copies == {"cloned": 1}
    assert [each.result.tokens for each in branches] == [reply_to(each.prompt.tolist(), 5) for each in branches]


def test_a_text_that_was_read_twice_is_kept_once():
    session = Session(slots=2, chunk=400)
    twins = [session.submit(LONG + text(20, seed), 1) for seed in (3, 4)]
    session.finish()
    assert [each.result.reused_tokens for each in twins] == [0, 0]
    assert len(session.runner.frames_in_use) <= 20 + 2 * 2


def test_idle_pages_past_their_limit_wait_in_ram_but_only_once_another_request_runs():
    session = Session(idle_frames=16)
    history, _, copies = session.run(LONG)
    assert (copies, len(session.runner.frames_in_use)) == ({}, 21)
    assert session.run(TITLE)[2] == {"saved": 21 - 8}
    history, reused, copies = session.run(history + TITLE)
    assert (reused, copies) == (330, {"fetched": 13})
    assert session.run(OTHER[:30])[2]["saved"] <= 5  # those that are full still have their copies


def test_a_next_turn_is_reused_without_any_memory_for_reuse():
    session = Session(slots=2, memory=0, idle_frames=16, snapshot_bytes=10)
    histories = [session.run(prompt, 9)[0] for prompt in (LONG, OTHER)]
    for history in histories:
        assert session.run(history + TITLE)[1:] == (len(history) - 1, {})
    session.run(TITLE)  # a third conversation does need some
    assert session.run(histories[0] + TITLE)[1] == 0


def test_another_scope_reuses_nothing_and_is_not_cut_where_it_parts():
    session = Session()
    session.run(LONG, scope="one")
    guess = session.submit(LONG[:200] + OTHER, scope="another")
    session.finish()
    assert (guess.result.reused_tokens, guess.branches) == (0, set())
    assert session.run(LONG, scope="one")[1] == len(LONG) - 8


def test_when_replies_outgrow_the_pool_the_youngest_waits_with_its_pages_in_ram():
    session = Session(slots=2, frames=32, memory=0)
    older, younger = (session.submit(prompt[:100], 350) for prompt in (LONG, OTHER))
    while not older.done:
        session.turn()
        assert not older.parked
    assert younger.parked and any(page.frame is None for page in younger.pages)
    session.finish()
    assert [each.result.tokens for each in (older, younger)] == [reply_to(each[:100], 350) for each in (LONG, OTHER)]
    assert_every_page_is_free_or_cached(session)


def test_a_prompt_that_does_not_fit_beside_a_running_one_waits_without_a_slot():
    session = Session(slots=2, frames=32)
    first, second = (session.submit(prompt, 20) for prompt in (LONG, OTHER))
    while not first.done:
        assert session.scheduler.waiting[-1] is second
        session.turn()
    session.finish()
    assert second.result.tokens == reply_to(OTHER, 20)


def test_others_get_eight_steps_between_two_chunks():
    session = Session(slots=2)
    session.submit(TITLE, 300)
    while not session.turn().decode:
        pass
    session.submit(LONG)
    works = [session.turn() for _ in range(10)]
    assert [bool(each.chunk) for each in works].count(True) == 2 and works[0].chunk
    assert [each.most_steps for each in works[1:9] if each.decode][:3] == [8, 7, 6]


@pytest.mark.parametrize(("added", "ends"), [(39, [370]), (40, [352, 371])])
def test_a_turn_that_fits_a_chunk_is_read_in_one(added, ends):
    session = Session()
    history = session.run(LONG, 9)[0]  # 338 of its tokens are computed, and a step reads a prompt's last 8
    session.submit(history + text(added, seed=3))
    assert [work.chunk.end for work in (session.turn() for _ in range(4)) if work.chunk] == ends


def test_a_reply_whose_steps_ran_past_a_stop_string_leaves_no_snapshot_there():
    session, wanted = Session(), reply_to(LONG, 40)
    history = session.run(LONG, 40, stop=(f"<{wanted[19]}><{wanted[20]}>",))[0]
    assert history == LONG + wanted[:21]
    assert session.run(history + TITLE)[1] == len(LONG) - 8


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_long_branching_cancelled_and_overcommitted_requests(seed):
    rng, slots = np.random.default_rng(seed), 1 + seed % 4
    memory = int(rng.choice([0, 30, 1000]))
    session = Session(slots=slots, frames=33, idle_frames=8, memory=memory, snapshot_bytes=seed % 3, seed=seed)
    texts, requests, parked = [[]], [], False
    for _ in range(700):
        if len(session.scheduler.requests) <= slots and rng.random() < 0.2:
            old = texts[rng.integers(-min(5, len(texts)), 0)]
            kept = old if rng.random() < 0.6 else old[: rng.integers(len(old) + 1)]
            prompt, count = kept[:300] + text(rng.integers(1, 60), rng.integers(1 << 30)), int(rng.integers(1, 150))
            requests.append(session.submit(prompt, count, scope="ab"[rng.random() < 0.1]))
            texts.append(prompt + reply_to(prompt, count))
        if session.scheduler.requests and rng.random() < 0.01:
            rng.choice(session.scheduler.requests).cancelled = True
        session.turn()
        parked |= any(each.parked for each in session.scheduler.active)
    session.finish()
    for request, whole in zip(requests, texts[1:], strict=True):
        assert request.finished.error is None
        assert request.tokens == (whole[: len(request.tokens)] if request.cancelled else whole)
    assert_every_page_is_free_or_cached(session)
    assert session.scheduler.prefix_cache.held_bytes <= max(memory, 2 * slots * (seed % 3))
    assert any(each.result.reused_tokens for each in requests) or not memory
    assert slots < 3 or session.runner.copies["fetched"] or parked


def test_all_this_runs_where_jax_cannot_be_imported():
    others = [__file__, "--noconftest", "--quiet", "-p", "no:cacheprovider", "-k", "not any_mix and not where_jax"]
    script = f"import sys, pytest; sys.modules['jax'] = None; sys.exit(pytest.main({others!r}))"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_keys_part_at_a_pictures_first_token_by_its_content_and_shape():
    black = np.zeros((64, 128, 3), np.uint8)
    versions = [(), *((PlacedPicture(16, Picture(each)),) for each in (black, black + 1, black.reshape(128, 64, 3)))]
    keys = [Keys("", LONG, 16, pictures) for pictures in versions]
    assert [len({each.up_to(position) for each in keys}) for position in (15, 16, 20, 300)] == [1, 4, 4, 4]
