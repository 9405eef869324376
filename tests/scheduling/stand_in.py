"""A runner without a model or JAX. It holds the scheduler to its word: each key it reads must be the text's own."""

import collections
from types import SimpleNamespace

import numpy as np

from strata_jax.conversations.disk import Disk
from strata_jax.conversations.prefix_cache import CacheLimits
from strata_jax.engine.generation import Generation
from strata_jax.engine.host_threads import HostThreads
from strata_jax.engine.scheduler import Limits, Scheduler
from strata_jax.options import GenerateOptions
from strata_jax.runtime.work import Outcome, Part, Pass, Saved, StateLayout, StepResult

WINDOW, LOOKAHEAD = 8, 3
SPOILED = -1
TOKENIZER = SimpleNamespace(end_ids=(), token_bytes=lambda token: f"<{token}>".encode())


def keys_of(tokens):
    """A number for each position that, like a real key, depends on all tokens up to it."""
    return np.cumsum((np.array(tokens, np.int64) + 1) * np.arange(1, len(tokens) + 1))


def next_token(key):
    return int(key % 997)


def reply_to(prompt, count):
    """What the stand-in's model says, worked out without pages or snapshots."""
    text = list(prompt)
    for _ in range(count):
        text.append(next_token(keys_of(text)[-1]))
    return text[len(prompt) :]


class Runner:
    def __init__(self, limits, rng):
        self._limits, self._rng, self._page = limits, rng, limits.cache.page_size
        self._memory = np.full((limits.frames, self._page), SPOILED)
        self._tables, self._recurrent, self._sequences = {}, {}, {}
        self._queued = collections.deque()  # steps that have run ahead
        self.copies = collections.Counter()
        self.frames_in_use = frozenset()

    def _read(self, slot, tokens, start, end):
        """Writes the keys of these positions, and returns the last."""
        places = np.array(self._tables[slot])[np.arange(end) // self._page], np.arange(end) % self._page
        keys = keys_of(tokens[:end])
        np.testing.assert_array_equal(self._memory[places][:start], keys[:start])
        assert start == 0 or self._recurrent[slot] == keys[start - 1]
        self._memory[places[0][start:], places[1][start:]] = keys[start:]
        self._recurrent[slot] = keys[-1]
        return keys[-1]

    def _step(self, wishes):
        results = {}
        for wish in wishes:
            sequence = self._sequences[wish.slot]
            if len(sequence.tokens) == sequence.max_length:
                continue
            kept = sequence.tokens[sequence.num_computed + 1 :]
            for _ in range(min(self._rng.integers(1, 4), sequence.max_length - len(sequence.tokens))):
                key = self._read(wish.slot, sequence.tokens, sequence.num_computed, len(sequence.tokens))
                sequence.num_computed = len(sequence.tokens)
                sequence.tokens.append(next_token(key))
                kept.append(sequence.tokens[-1])
            rejected = sequence.num_computed + np.arange(WINDOW - 1)
            self._memory[np.array(self._tables[wish.slot])[rejected // self._page], rejected % self._page] = SPOILED
            results[wish.request] = StepResult(kept, [0.0] * len(kept), None, len(kept), None, {}, [], [], [])
        return results

    def _copy(self, source, target):
        values = source.arrays[0] if isinstance(source, Saved) else self._memory[source].copy()
        self.copies["saved" if isinstance(target, Saved) else "fetched" if isinstance(source, Saved) else "cloned"] += 1
        if isinstance(target, Saved):
            target.arrays = [values]
        else:
            self._memory[target] = values

    def run(self, work):
        if work.decode:
            assert not work.stops_steps
            while len(self._queued) < LOOKAHEAD:
                self._queued.append(self._step(work.decode))
            first = self._queued.popleft()
            return Outcome(steps=[first], ran_on=frozenset().union(*self._queued))
        outcome = Outcome(steps=list(self._queued))
        self._queued.clear()
        for copy in work.page_copies:
            self._copy(*copy)
        if work.frames_in_use is not None:
            self.frames_in_use = work.frames_in_use
        self._memory[sorted(set(range(self._limits.frames)) - self.frames_in_use)] = SPOILED  # by experts
        self._tables |= work.tables
        for slot, room in work.snapshots:
            room.arrays = [[self._recurrent[slot]]]
        for admission in work.admissions:
            self._recurrent[admission.slot] = admission.recurrent_state and admission.recurrent_state.arrays[0][0]
        for start in work.starts:
            self._sequences[start.slot] = SimpleNamespace(**start._asdict() | {"tokens": list(start.tokens)})
        if chunk := work.chunk:
            self._read(chunk.slot, chunk.tokens, chunk.start, chunk.start + chunk.length)
            outcome.passes = [Pass(chunk.length, chunk.start + chunk.length, {}, None, [])]
        return outcome


class Session:
    """A scheduler and that runner. By default a page has 16 positions and takes one byte, and a snapshot takes none."""

    def __init__(self, *, slots=1, frames=64, idle_frames=None, memory=1000, chunk=32, seed=0, store=None, **sizes):
        sizes = {"page_size": 16, "page_bytes": 1, "snapshot_bytes": 0} | sizes
        cache = CacheLimits(**sizes, memory=memory, idle_frames=idle_frames or frames, conversations=slots)
        self.limits = Limits(slots, chunk, WINDOW, (LOOKAHEAD + 1) * WINDOW, frames, True, True, cache)
        number = np.dtype(np.int64)
        layout = StateLayout([[Part("keys", (cache.page_size,), number)]], [[Part("last key", (), number)]])
        self.disk = store and Disk(store, layout, cache.page_size, HostThreads(lambda: None))
        self.scheduler, self.runner = (
            Scheduler(self.limits, self.disk),
            Runner(self.limits, np.random.default_rng(seed)),
        )

    def submit(self, prompt, count=1, *, scope="", **options):
        request = Generation(prompt, GenerateOptions(**options), None, len(prompt) + count, TOKENIZER, 1000)
        request.scope = scope
        if self.disk:
            self.disk.refresh()
        self.scheduler.submit(request)
        return request

    def turn(self):
        work = self.scheduler.schedule()
        self.scheduler.record(work, self.runner.run(work))
        self.scheduler.wait_for_disk(work)
        return work

    def finish(self):
        while self.scheduler.requests or (self.disk and self.disk.saver.busy):
            self.turn()
        self.turn()

    def run(self, prompt, count=1, **options):
        """Alone. Returns the whole text, the tokens reused, and the pages copied."""
        self.runner.copies.clear()
        request = self.submit(prompt, count, **options)
        self.finish()
        assert request.finished.error is None
        return request.tokens, request.result.reused_tokens, dict(self.runner.copies)
