"""Time a long conversation's next turn after a restart, cold and from --reuse-dir, and what saving costs decoding.

    python -m experiments.restart --model flash-next.gguf --vram-limit 12GiB --out report [--tokens 64000]

Each start is a new process. The conversations lie in a temporary folder under --out, so put that on the disk to be
measured. The exit status is 1 if the restored reply differs from the cold one, or if a target in the report is missed.
"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags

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


class FirstTurns(NamedTuple):
    next_prompt: list[int]  # of the first conversation
    prompt_seconds: float  # this and the next are medians over the conversations
    decode_seconds: float


def _random_ids(engine: Engine, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(engine.config.vocab, size=count).tolist()


def first_turns(engine: Engine, tokens: int, repeats: int) -> FirstTurns:
    """A short request follows each long one at once, so that it decodes while the long one's end is saved."""
    prompts = [_random_ids(engine, tokens, seed) for seed in range(repeats)]
    pairs = [
        (engine.generate(prompt, **_REPLY), engine.generate(prompt[-_SHORT_TOKENS:], **_REPLY)) for prompt in prompts
    ]
    return FirstTurns(
        next_prompt=prompts[0] + pairs[0][0].tokens + _random_ids(engine, _SHORT_TOKENS, repeats),
        prompt_seconds=statistics.median(long.prompt_seconds for long, _ in pairs),
        decode_seconds=statistics.median(long.decode_seconds + short.decode_seconds for long, short in pairs),
    )


def next_turn(engine: Engine, prompt: list[int]) -> tuple[Result, float, str]:
    """The reply, the seconds from the call to its first token, and the setup."""
    times, began = [], time.perf_counter()
    result = engine.submit(prompt, on_event=lambda _: times.append(time.perf_counter()), **_REPLY).result
    return result, times[0] - began, runner.describe_setup(engine)


def _with_an_engine[T](model: str, load: runner.Load, use: Callable[..., T], *arguments: Any) -> T:
    with Engine.load(model, **load) as engine:
        engine.warm_up(time_drafts=False)
        return use(engine, *arguments)


def after_a_start[T](model: str, load: runner.Load, use: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_with_an_engine, model, load, use, *arguments).result()


def work(model: str, load: runner.Load, out: Path, tokens: int, repeats: int) -> bool:
    load = {"max_context": tokens + 2 * _REPLY_TOKENS + _SHORT_TOKENS} | load
    unsaved = after_a_start(model, load, first_turns, tokens, repeats)
    cold, cold_seconds, setup = after_a_start(model, load, next_turn, unsaved.next_prompt)
    with tempfile.TemporaryDirectory(dir=out) as folder:
        saved = after_a_start(model, load | {"reuse_dir": folder}, first_turns, tokens, repeats)
        files = list(Path(folder).glob("*/*"))
        size, disk_seconds = sum(each.stat().st_size for each in files) / repeats, seconds_to_read(files) / repeats
        restored, seconds, _ = after_a_start(model, load | {"reuse_dir": folder}, next_turn, saved.next_prompt)

    allowed, slowdown = _SECONDS_BEYOND_THE_DISK + disk_seconds, saved.decode_seconds / unsaved.decode_seconds - 1
    is_exact = (restored.tokens, restored.logprobs) == (cold.tokens, cold.logprobs)
    checks = [
        ("Tokens restored", restored.reused_tokens, f"at least {tokens}", restored.reused_tokens >= tokens),
        ("The reply's bits", "the cold one's" if is_exact else "others", "the cold one's", is_exact),
        ("First token, restored", f"{seconds:.2f} s", f"within {allowed:.2f} s", seconds <= allowed),
        (
            "First token, cold",
            f"{cold_seconds:.2f} s",
            f"{_LEAST_GAIN} times that",
            cold_seconds >= _LEAST_GAIN * seconds,
        ),
        ("Decoding while saving", f"{slowdown:+.1%} time", f"under {_MOST_SLOWDOWN:.0%}", slowdown < _MOST_SLOWDOWN),
    ]
    rows = ([what, found, target, "yes" if met else "NO"] for what, found, target, met in checks)
    runner.publish(
        out,
        f"A conversation of {tokens} tokens with {setup}.",
        runner.markdown_table(["", "Found", "Target", "Met"], rows),
        f"Its files have {format_size(size)}, which the disk reads in {disk_seconds:.2f} s. "
        f"Its prompt took {saved.prompt_seconds:.2f} s while saving, and {unsaved.prompt_seconds:.2f} s without.",
    )
    return all(met for *_, met in checks)


if __name__ == "__main__":
    flags.DEFINE_integer("tokens", 64000, "In the conversation's first prompt.", lower_bound=256)
    flags.DEFINE_integer("repeats", 3, "Conversations over which decoding is timed.", lower_bound=1)
    runner.run(work, sets=("reuse", "reuse_dir", "reuse_disk"))
