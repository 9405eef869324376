"""Time a screenshot's first token against a text's of as many tokens, and what the encoder costs text.

    python -m experiments.synth_gguf flash-next flash-next.gguf --set encoder=full
    python -m experiments.screenshot --model flash-next.gguf --vram-limit 12GiB --out report

It starts two processes, one with the encoder and one without. Under experiments.ballast it also shows whether the limit
holds. A host's speed drifts by more than the encoder may cost, so to compare the steps, give --together.
The exit status is 1 if the encoder changes a text's reply, or if a target in the report is missed.
"""

import io
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags
from PIL import Image

from experiments.engine_process import EngineProcess
from experiments.restart import Check, random_ids, table_of
from strata_jax import Engine
from strata_jax.engine.prompts import AnyPrompt, Messages
from strata_jax.runners import runner

_MOST_EXTRA_SECONDS = 0.5
_MOST_CHANGE = 0.01
_SHORT_TOKENS = 32
_REPLY_TOKENS = 256


class Reply(NamedTuple):
    step_seconds: float
    logprobs: list[float]
    slots: int  # of the engine


class FirstTokens(NamedTuple):
    prompt_tokens: int
    picture_seconds: float  # this and the next are medians
    text_seconds: float
    setup: str


def reply_to_text(engine: Engine, seed: int) -> Reply:
    prompt = random_ids(engine, _SHORT_TOKENS, seed)
    result = engine.generate(prompt, max_new_tokens=_REPLY_TOKENS, ignore_eos=True, temperature=1)
    return Reply(result.decode_seconds / (result.rounds - 1), result.logprobs, engine.plan.expert_slots)


def replies_of(processes: Sequence[EngineProcess], repeats: int) -> list[list[Reply]]:
    """For each process. They take turns, with the same prompt."""
    for process in processes:
        process.wait_until_ready()
    by_prompt = [[process.ask(reply_to_text, seed) for process in processes] for seed in range(repeats)]
    return list(map(list, zip(*by_prompt, strict=True)))


def _question(width: int, height: int, seed: int) -> Messages:
    """With a PNG file, as its decoding is part of the wait. Blocks of colour compress as a screen does."""
    blocks = np.random.default_rng(seed).integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST).save(file, "PNG")
    return [{"role": "user", "content": [{"type": "image", "image": file.getvalue()}]}]


def _seconds_to_first_token(engine: Engine, prompt: AnyPrompt) -> float:
    began = time.perf_counter()
    engine.generate(prompt, max_new_tokens=1)
    return time.perf_counter() - began


def first_tokens(engine: Engine, width: int, height: int, repeats: int) -> FirstTokens:
    """Each picture and each text is new, so nothing is reused."""
    questions = [_question(width, height, seed) for seed in range(repeats)]
    length = len(engine.template.prompt(questions[0]).ids)
    texts = [random_ids(engine, length, repeats + seed) for seed in range(repeats)]
    return FirstTokens(
        prompt_tokens=length,
        picture_seconds=statistics.median(_seconds_to_first_token(engine, each) for each in questions),
        text_seconds=statistics.median(_seconds_to_first_token(engine, each) for each in texts),
        setup=runner.describe_setup(engine),
    )


def work(model: str, load: runner.Load, out: Path, width: int, height: int, repeats: int, together: bool) -> bool:
    without_encoder = load | {"mmproj": "none"}
    if not together:
        with EngineProcess(model, without_encoder) as other:
            (blind,) = replies_of([other], repeats)
    with EngineProcess(model, load) as process:
        if together:
            with EngineProcess(model, without_encoder) as other:
                seeing, blind = replies_of([process, other], repeats)
        else:
            (seeing,) = replies_of([process], repeats)
        first = process.ask(first_tokens, width, height, repeats)

    allowed = first.text_seconds + _MOST_EXTRA_SECONDS
    is_exact = [each.logprobs for each in seeing] == [each.logprobs for each in blind]
    changes = [one.step_seconds / other.step_seconds - 1 for one, other in zip(seeing, blind, strict=True)]
    blind_step_seconds = statistics.median(each.step_seconds for each in blind)
    checks = [
        Check(
            "First token after a picture",
            found=f"{first.picture_seconds:.2f} s",
            target=f"within {_MOST_EXTRA_SECONDS} s of the text's {first.text_seconds:.2f} s",
            met=first.picture_seconds <= allowed,
        ),
        Check(
            "Text's step",
            found=f"{statistics.median(changes):+.2%} ({min(changes):+.2%} to {max(changes):+.2%} by prompt)",
            target=f"within {_MOST_CHANGE:.0%} of {1000 * blind_step_seconds:.2f} ms",
            met=statistics.median(changes) <= _MOST_CHANGE,
        ),
        Check(
            "Expert slots",
            found=str(seeing[0].slots),
            target=f"within {_MOST_CHANGE:.0%} of {blind[0].slots}",
            met=seeing[0].slots >= (1 - _MOST_CHANGE) * blind[0].slots,
        ),
        Check("Text's bits", found="the same" if is_exact else "others", target="the same", met=is_exact),
    ]
    runner.publish(
        out,
        f"A picture of {width} x {height} in a prompt of {first.prompt_tokens} tokens, with {first.setup}. "
        "The last three targets are from a start without the encoder.",
        table_of(checks),
    )
    return all(each.met for each in checks)


if __name__ == "__main__":
    flags.DEFINE_integer("width", 1920, "Of the picture, in pixels.", lower_bound=8)
    flags.DEFINE_integer("height", 1080, "Of the picture, in pixels.", lower_bound=8)
    flags.DEFINE_integer("repeats", 5, "Pictures, texts and replies that are timed.", lower_bound=1)
    flags.DEFINE_bool("together", False, "Load both engines at once, to take turns. It needs twice the memory.")
    runner.run(work)
