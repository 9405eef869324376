"""A request's counts of tokens and its times, for its client and for the log."""

from dataclasses import dataclass
from typing import Any

from strata_jax import Finished, Result, Token
from strata_jax.engine.results import Progress


@dataclass
class _Run:
    """One request to the engine. Its times are the server's own until it ends, and then the engine's."""

    is_sequel: bool  # whether it goes on with a reply, so that its prompt is no part of the client's
    began: float
    prompt_tokens: int = 0
    reused: int = 0
    read: int = 0
    generated: int = 0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    drafts_offered: int = 0
    drafts_accepted: int = 0


def _rates(name: str, tokens: int, seconds: float, timed_tokens: int) -> dict[str, float]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed_tokens if timed_tokens else 0.0,
        f"{name}_per_second": timed_tokens / seconds if seconds else 0.0,
    }


class Meter:
    """Sums over a request's choices, so that a speed is that of one choice. The names are llama.cpp's."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._current: dict[int, _Run] = {}

    def note(self, number: int, event: Progress | Token | Finished, at: float) -> None:
        if isinstance(event, Finished) and not isinstance(event.result, Result):  # a score
            return
        run = self._current.get(number) or self.begin(number, at)
        if isinstance(event, Progress):
            run.read, run.prompt_tokens, run.reused = event.read, event.total, event.reused
            run.prompt_seconds = at - run.began
        elif isinstance(event, Token):
            if not run.generated:
                run.prompt_seconds, run.read = at - run.began, run.prompt_tokens
            run.generated += 1
            run.decode_seconds = at - run.began - run.prompt_seconds
        else:
            result = event.result
            run.prompt_tokens, run.reused, run.generated = (
                result.prompt_tokens,
                result.reused_tokens,
                len(result.tokens),
            )
            run.prompt_seconds, run.decode_seconds = result.prompt_seconds, result.decode_seconds
            run.drafts_offered, run.drafts_accepted = result.drafts_offered, result.drafts_accepted

    def begin(self, number: int, at: float) -> _Run:
        self._runs.append(_Run(is_sequel=number in self._current, began=at))
        self._current[number] = self._runs[-1]
        return self._runs[-1]

    @property
    def _prompts(self) -> list[_Run]:
        return [run for run in self._runs if not run.is_sequel]

    def prompt_progress(self) -> dict[str, Any]:
        prompts = self._prompts
        return {
            "total": sum(run.prompt_tokens for run in prompts),
            "cache": sum(run.reused for run in prompts),
            "processed": sum(run.read for run in prompts),
            "time_ms": round(1000 * max((run.prompt_seconds for run in prompts), default=0)),
        }

    def timings(self) -> dict[str, Any]:
        prompts, runs = self._prompts, self._runs
        computed = sum(run.read - run.reused for run in prompts)
        after_the_first = sum(max(run.generated - 1, 0) for run in runs)  # whose time is the prompt's
        generated, decode_seconds = sum(run.generated for run in runs), sum(run.decode_seconds for run in runs)
        return {
            "cache_n": sum(run.reused for run in prompts),
            **_rates("prompt", computed, sum(run.prompt_seconds for run in prompts), computed),
            **_rates("predicted", generated, decode_seconds, after_the_first),
            "draft_n": sum(run.drafts_offered for run in runs),
            "draft_n_accepted": sum(run.drafts_accepted for run in runs),
        }

    def summary(self) -> str:
        """Empty if the engine never began."""
        if not self._runs:
            return ""
        timings, total = self.timings(), self.prompt_progress()["total"]
        parts = [
            f"{total} prompt tokens ({timings['cache_n']} reused) at {timings['prompt_per_second']:.0f} tok/s",
            f"{timings['predicted_n']} generated at {timings['predicted_per_second']:.1f} tok/s",
        ]
        if timings["draft_n"]:
            parts.append(f"{timings['draft_n_accepted']} of {timings['draft_n']} drafts accepted")
        return "; ".join(parts)
