"""Time a long conversation's next turn after a restart, cold and from --reuse-dir, and what saving costs decoding.

    python -m experiments.restart --model flash-next.gguf --vram-limit 12GiB --out report [--tokens 64000]

Each start is a new process. The conversations lie in a temporary folder under --out, so put that on the disk to be
measured. The exit status is 1 if a reused reply differs from the cold one, or if a target in the report is missed.
"""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags

from experiments.engine_process import after_a_start
from strata_jax import Engine, Result
from strata_jax.runners import runner
from strata_jax.runners.disk_speed import seconds_to_read
from strata_jax.sizes import format_size

_REPLY_TOKENS = 256
_SHORT_TOKENS = 32
_SECONDS_BEYOND_THE_DISK = 1
_LEAST_GAIN = 5
_MOST_SLOWDOWN = 0.02
_REPLY: dict[str, Any] = {"max_new_tokens": _REPLY_TOKENS, "ignore_eos": True, "temperature": 1.0}


class Check(NamedTuple):
    what: str
    found: str
    target: str
    met: bool


def table_of(checks: Sequence[Check]) -> str:
    rows = ([each.what, each.found, each.target, "yes" if each.met else "NO"] for each in checks)
    return runner.markdown_table(["", "Found", "Target", "Met"], rows)


class FirstTurns(NamedTuple):
    next_prompt: list[int]  # of the first conversation
    prompt_seconds: float  # this and the next are medians over the conversations
    decode_seconds: float


def random_ids(engine: Engine, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(engine.config.vocab, size=count).tolist()


def first_turns(engine: Engine, tokens: int, repeats: int) -> FirstTurns:
    """A short request follows each long one at once, so that it decodes while the long one's end is saved."""
    prompts = [random_ids(engine, tokens, seed) for seed in range(repeats)]
    pairs = [
        (engine.generate(prompt, **_REPLY), engine.generate(prompt[-_SHORT_TOKENS:], **_REPLY)) for prompt in prompts
    ]
    return FirstTurns(
        next_prompt=prompts[0] + pairs[0][0].tokens + random_ids(engine, _SHORT_TOKENS, repeats),
        prompt_seconds=statistics.median(long.prompt_seconds for long, _ in pairs),
        decode_seconds=statistics.median(long.decode_seconds + short.decode_seconds for long, short in pairs),
    )


def turns_without_a_restart(engine: Engine, tokens: int, repeats: int) -> tuple[FirstTurns, dict[str, Result]]:
    """On a small card, the later conversations have pushed the first one's pages to RAM."""
    turns = first_turns(engine, tokens, repeats)
    resumed = engine.generate(turns.next_prompt, **_REPLY)
    beside, _ = engine.generate_batch([turns.next_prompt, turns.next_prompt[:-1]], **_REPLY)
    return turns, {"after other conversations": resumed, "beside one with its beginning": beside}


def next_turn(engine: Engine, prompt: list[int]) -> tuple[Result, float, str]:
    """The reply, the seconds from the call to its first token, and the setup."""
    times, began = [], time.perf_counter()
    result = engine.submit(prompt, on_event=lambda _: times.append(time.perf_counter()), **_REPLY).result
    return result, times[0] - began, runner.describe_setup(engine)


def _has_cold_bits(way: str, result: Result, cold: Result, tokens: int) -> Check:
    is_exact = (result.tokens, result.logprobs) == (cold.tokens, cold.logprobs)
    return Check(
        f"The reply, {way}",
        found=f"{'the cold' if is_exact else 'other'} bits, {result.reused_tokens} tokens reused",
        target=f"the cold bits, at least {tokens}",
        met=is_exact and result.reused_tokens >= tokens,
    )


def work(model: str, load: runner.Load, out: Path, tokens: int, repeats: int) -> bool:
    load = {"max_context": tokens + 2 * _REPLY_TOKENS + _SHORT_TOKENS, "batch": 2} | load
    unsaved, replies = after_a_start(model, load, turns_without_a_restart, tokens, repeats)
    cold, cold_seconds, setup = after_a_start(model, load, next_turn, unsaved.next_prompt)
    with tempfile.TemporaryDirectory(dir=out) as folder:
        saving = load | {"reuse_dir": folder}
        saved = after_a_start(model, saving, first_turns, tokens, repeats)
        files = list(Path(folder).glob("*/*"))
        size = sum(each.stat().st_size for each in files) / repeats
        disk_seconds = seconds_to_read(files) / repeats
        replies["from disk"], seconds, _ = after_a_start(model, saving, next_turn, saved.next_prompt)

    allowed = _SECONDS_BEYOND_THE_DISK + disk_seconds
    slowdown = saved.decode_seconds / unsaved.decode_seconds - 1
    checks = [
        *(_has_cold_bits(way, reply, cold, tokens) for way, reply in replies.items()),
        Check("First token, restored", f"{seconds:.2f} s", f"within {allowed:.2f} s", met=seconds <= allowed),
        Check(
            "First token, cold",
            found=f"{cold_seconds:.2f} s",
            target=f"{_LEAST_GAIN} times that",
            met=cold_seconds >= _LEAST_GAIN * seconds,
        ),
        Check(
            "Decoding while saving",
            found=f"{slowdown:+.1%} time",
            target=f"under {_MOST_SLOWDOWN:.0%}",
            met=slowdown < _MOST_SLOWDOWN,
        ),
    ]
    runner.publish(
        out,
        f"A conversation of {tokens} tokens with {setup}.",
        table_of(checks),
        f"Its files have {format_size(size)}, which the disk reads in {disk_seconds:.2f} s. "
        f"Its prompt took {saved.prompt_seconds:.2f} s while saving, and {unsaved.prompt_seconds:.2f} s without.",
    )
    return all(each.met for each in checks)


if __name__ == "__main__":
    flags.DEFINE_integer("tokens", 64000, "In the conversation's first prompt.", lower_bound=256)
    flags.DEFINE_integer("repeats", 3, "Conversations over which decoding is timed.", lower_bound=1)
    runner.run(work, sets=("reuse", "reuse_dir", "reuse_disk"))
