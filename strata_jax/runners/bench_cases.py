"""What the benchmark can measure. A case is the options of an engine, and a function that gives figures from it."""

import dataclasses
import functools
import hashlib
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from strata_jax import Engine, Result, StrataError
from strata_jax.placement.host_memory import array_at
from strata_jax.runners.disk_speed import seconds_to_read
from strata_jax.runners.few_multiprocessors import RTX_5070, few_multiprocessors
from strata_jax.runners.profile_round import steady_rounds
from strata_jax.runners.traces import device_events

type Figures = dict[str, Any]

NEW_TOKENS = 256
SHORT, LONG, LONGEST = 4096, 32768, 131072
_UNTIL_IDLE_SECONDS = 0.3
_TURNS_AT = 28000
TURN_LENGTHS = (40, 300, 2000)
_FILES_TO_TIME = 4
_SECONDS_ON_FEW = 5  # a reply must end within them
ROOM = 1024  # for the replies
_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "count": {"type": "integer"},
        "done": {"type": "boolean"},
    },
    "required": ["name", "count", "done"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": NEW_TOKENS}  # so that no reply ends early


@dataclasses.dataclass
class Runner:
    engine: Engine
    repeats: int
    trace: Path  # a folder
    seed: int = 0  # of the prompts, so that figures that are to be compared come from the same ones
    short: int = SHORT  # tokens of a prompt, unless a case is about another length

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)

    def prompt(self, length: int) -> list[int]:
        return self._rng.integers(self.engine.config.vocab, size=length).tolist()

    def generate(self, prompt: Sequence[int], tokens: int = NEW_TOKENS, **options: Any) -> Result:
        return self.engine.submit(prompt, max_new_tokens=tokens, ignore_eos=True, **options).result

    def medians(self, run: Callable[[], Mapping[str, float]]) -> Figures:
        runs = [run() for _ in range(self.repeats)]
        by_name = {name: [each[name] for each in runs] for name in runs[0]}
        return {name: {"median": statistics.median(v), "min": min(v), "max": max(v)} for name, v in by_name.items()}

    def fixed_prompt(self) -> list[int]:
        return np.random.default_rng(1).integers(self.engine.config.vocab, size=self.short).tolist()

    def stream_hash(self, **options: Any) -> str:
        """Of sampled tokens and their log-probabilities. It must be the same in every case."""
        result = self.generate(self.fixed_prompt(), 64, temperature=1, **options)
        if len(set(result.tokens)) < 8:
            raise StrataError("the stream is nearly constant, so its hash would prove nothing")
        return _hash(result.tokens, result.logprobs)


def _hash(tokens: list[int], logprobs: list[float]) -> str:
    return hashlib.sha256(repr((tokens, logprobs)).encode()).hexdigest()[:12]


def _round_ms(result: Result) -> float:
    return 1e3 * result.decode_seconds / (result.rounds - 1)


def decoding(runner: Runner, length: int, **options: Any) -> Figures:
    def run() -> dict[str, float]:
        reads = [runner.engine.stats().expert_disk_reads]  # so far: before the prompt, and after each of its chunks

        def note_reads(_: object) -> None:
            reads.append(runner.engine.stats().expert_disk_reads)

        result = runner.generate(runner.prompt(length), on_progress=note_reads, **options)
        figures = {"prompt_tok_s": length / result.prompt_seconds, "round_ms": _round_ms(result)}
        if "temperature" in options:  # only then are random weights' drafts accepted
            figures["tok_s"] = result.tokens_per_second
        if result.expert_disk_reads:
            figures["prompt_disk_reads"] = reads[-1] - reads[0]
            figures["disk_reads"] = (result.expert_disk_reads - figures["prompt_disk_reads"]) / result.rounds
        if result.expert_misses:
            figures["missed_mb"] = result.expert_bytes_moved / result.rounds / 1e6
            figures["rows"] = 1 + result.drafts_offered / result.rounds
        return figures

    label = ", ".join(
        [str(length), *(f"{name} {options[name]}" for name in ("temperature", "top_p") if name in options)]
    )
    return {f"{name} at {label}": value for name, value in runner.medians(run).items()}


def short_only(runner: Runner) -> Figures:
    return decoding(runner, runner.short)


def rounds(runner: Runner) -> Figures:
    return decoding(runner, runner.short) | decoding(runner, runner.short, temperature=1)


def on_few_multiprocessors(runner: Runner) -> Figures:
    def run() -> dict[str, float]:
        with few_multiprocessors(RTX_5070, _SECONDS_ON_FEW):
            result = runner.generate(runner.prompt(runner.short))
        return {"prompt_tok_s": runner.short / result.prompt_seconds, "round_ms": _round_ms(result)}

    return runner.medians(run)


def top_p(runner: Runner) -> Figures:
    return decoding(runner, runner.short, temperature=1) | decoding(runner, runner.short, temperature=1, top_p=0.95)


def under_schema(runner: Runner) -> Figures:
    """The same prompts and seeds, with and without a grammar."""

    def run() -> dict[str, float]:
        prompt, options = runner.prompt(runner.short), {"max_new_tokens": NEW_TOKENS, "temperature": 1}
        free = runner.generate(prompt, temperature=1)
        bound = runner.engine.generate(prompt, json_schema=_SCHEMA, **options)
        figures = {"free round_ms": _round_ms(free), "schema round_ms": _round_ms(bound)}
        return figures | {"schema rounds": bound.rounds, "schema rows": 1 + bound.drafts_offered / bound.rounds}

    return runner.medians(run)


def one_arithmetic(runner: Runner) -> Figures:
    """A reply's log-probabilities as it is generated, scored and continued. The hashes must be equal."""
    prompt = runner.fixed_prompt()
    whole = runner.generate(prompt, 64, temperature=1)
    text = [*prompt, *whole.tokens]
    continued = runner.generate(text[:-32], 32, temperature=1)
    scored = runner.engine.score(text).logprobs[-64:].tolist()
    return {
        "generated": _hash(whole.tokens, whole.logprobs),
        "scored": _hash(whole.tokens, scored),
        "continued": _hash(whole.tokens[:32] + continued.tokens, whole.logprobs[:32] + continued.logprobs),
        "reused tokens": continued.reused_tokens,
    }


def hooked(runner: Runner) -> Figures:
    """A capture must leave the hash as it is, and a steering vector must change it."""
    config = runner.engine.config
    point = f"layers.{config.layers // 2}.residual"
    vector = np.random.default_rng(0).normal(size=config.width).astype(np.float32)
    hooks = {point: lambda x: x + vector}
    hashes = {"captured hash": runner.stream_hash(capture=[point]), "hooked hash": runner.stream_hash(hooks=hooks)}
    return hashes | decoding(runner, runner.short, hooks=hooks)


def staged(runner: Runner) -> Figures:
    """As on several cards, though one card holds everything."""
    with mock.patch.object(runner.engine._loop.runner.steps, "fuses", False):  # noqa: SLF001
        return short_only(runner) | {"staged hash": runner.stream_hash()}


def python_drafter(runner: Runner) -> Figures:
    return decoding(runner, runner.short, drafter=lambda ids: ids[-3:])


def steps(runner: Runner) -> Figures:
    return decoding(runner, runner.short) | decoding(runner, LONG)


def drafting(runner: Runner) -> Figures:
    def run() -> dict[str, float]:
        result = runner.generate(runner.prompt(runner.short), 32, time_drafts=True)
        return {"draft_ms": 1e3 * result.draft_seconds / result.rounds}

    return runner.medians(run)


def _device_time(trace: Path) -> Figures:
    """The device's own time. What a round takes beyond it, the device is idle."""
    seen = steady_rounds(device_events(trace))
    busy = statistics.median(sum(event.duration_us for event in each) for each in seen)
    return {"launches": len(seen[0]), "device busy_ms": busy / 1e3}


def compile_stages(runner: Runner) -> None:
    """Timing the drafts runs the programs that a trace runs."""
    runner.generate(runner.prompt(runner.short), 4, time_drafts=True)


def traced(runner: Runner) -> Figures:
    with runner.engine.profile(runner.trace):
        runner.generate(runner.prompt(runner.short), 10)
    return _device_time(runner.trace)


def traced_slots(runner: Runner) -> Figures:
    """Greedy, so that random weights accept no draft and all eight replies last about as long."""
    prompts = [runner.prompt(128) for _ in range(8)]
    with runner.engine.profile(runner.trace):
        runner.engine.generate_batch(prompts, max_new_tokens=32, ignore_eos=True)
    return _device_time(runner.trace)


def link(runner: Runner) -> Figures:
    """How fast a kernel that does nothing else reads the experts in host RAM. A CPU has no link."""
    if runner.engine.plan.stages[-1].device.device.platform != "gpu":
        return {}
    resources = runner.engine._loop.runner.deployment.beside_logits.target  # noqa: SLF001
    arrays = [
        array_at(host.unsafe_buffer_pointer(), (count, host.shape[1]), host.dtype, host.device)
        for host, count, _ in resources.cached_layers.values()
        if isinstance(host, jax.Array)
    ]
    if not arrays:  # they are in an arena
        return {}
    read = jax.jit(lambda array: array.max())
    read(arrays[0]).block_until_ready()
    began = time.perf_counter()
    jax.block_until_ready(list(map(read, arrays)))
    return {"pcie_gb_s": sum(array.nbytes for array in arrays) / (time.perf_counter() - began) / 1e9}


def cached(runner: Runner) -> Figures:
    """Sampled, since greedy decoding of random weights soon loops and stops missing."""
    return decoding(runner, runner.short, temperature=1) | link(runner)


def slots(runner: Runner) -> Figures:
    def run(count: int) -> dict[str, float]:
        prompts = [runner.prompt(128) for _ in range(count)]
        began = time.perf_counter()
        results = runner.engine.generate_batch(prompts, max_new_tokens=2 * NEW_TOKENS, ignore_eos=True, temperature=1)
        rate = sum(len(each.tokens) for each in results) / (time.perf_counter() - began)
        return {f"tok_s of {count}": rate, f"round_ms of {count}": statistics.median(map(_round_ms, results))}

    return runner.medians(lambda: run(1)) | runner.medians(lambda: run(8))


def next_turn(runner: Runner) -> Figures:
    history = runner.prompt(LONG)
    history += runner.generate(history, 16).tokens

    def run() -> dict[str, float]:
        history.extend(runner.prompt(100))
        began = time.perf_counter()
        history.extend(runner.generate(history, 1).tokens)
        return {"first_token_s": time.perf_counter() - began}

    return runner.medians(run)


def sampled(runner: Runner) -> Figures:
    """Random weights accept more drafts at the higher temperature."""
    return decoding(runner, runner.short, temperature=1) | decoding(runner, runner.short, temperature=4)


def held_widths(runner: Runner) -> Figures:
    """`sampled` again, with the adaptive width held at each number of rows. The head still makes three drafts."""
    width = runner.engine._loop.runner.lookahead.width  # noqa: SLF001
    if width is None:
        raise StrataError("this case needs an engine whose width adapts; see --spec-adapt")
    figures: Figures = {}
    for rows in (1, 2, 3, 4):
        with mock.patch.multiple(
            width, worth_verifying=lambda _, drafts=rows - 1: drafts, least_confidence=lambda _: (0, 0)
        ):
            held = sampled(dataclasses.replace(runner))
        figures |= {f"width {rows}: {name}": value for name, value in held.items()}
    return figures


def short_turns(runner: Runner) -> Figures:
    return runner.medians(
        lambda: {f"first_token_s of {n}": runner.generate(runner.prompt(n), 32).prompt_seconds for n in (40, 200)}
    )


def taking_turns(runner: Runner) -> Figures:
    """The first token of a turn of 40 tokens: in a conversation that is alone, and in two that alternate."""

    def turn(history: list[int]) -> float:
        history.extend(runner.prompt(40))
        result = runner.generate(history, 32, temperature=1)
        history.extend(result.tokens)
        return result.prompt_seconds

    one, other = runner.prompt(_TURNS_AT), runner.prompt(_TURNS_AT)
    turn(one)
    lone = runner.medians(lambda: {"lone first_token_s": turn(one)})
    turn(other)
    return lone | runner.medians(lambda: {"alternating first_token_s": (turn(one) + turn(other)) / 2})


def full_context(runner: Runner) -> Figures:
    """Replies that end at the context's limit. All but the first reuse the prompt."""
    length = min(LONGEST, runner.engine.plan.max_context) - NEW_TOKENS
    prompt, seeds = (
        np.random.default_rng(3).integers(runner.engine.config.vocab, size=length).tolist(),
        itertools.count(),
    )
    cold = runner.generate(prompt, temperature=1, seed=next(seeds))

    def run() -> dict[str, float]:
        result = runner.generate(prompt, temperature=1, seed=next(seeds))
        missed = result.expert_bytes_moved / len(result.tokens) / 1e6
        return {"full context tok_s": result.tokens_per_second, "full context missed_mb a token": missed}

    read = {
        "full context hash": _hash(cold.tokens, cold.logprobs),
        "full context prompt_tok_s": length / cold.prompt_seconds,
    }
    return read | runner.medians(run)


def on_a_fresh_server(runner: Runner) -> Figures:
    """With no earlier conversation in the pool."""
    one_at_a_time, runs = dataclasses.replace(runner, repeats=1), []
    for _ in range(runner.repeats):
        time.sleep(_UNTIL_IDLE_SECONDS)
        runner.engine._loop.scheduler.forget_all()  # noqa: SLF001
        runs.append(
            {name: each["median"] for name, each in decoding(one_at_a_time, runner.short, temperature=1).items()}
        )
    return runner.medians(runs.pop)


def agents_day(runner: Runner) -> Figures:
    """The same short prompts before and after long conversations. Another scope keeps them from being reused."""
    figures = on_a_fresh_server(runner) | taking_turns(runner) | full_context(runner)
    after = decoding(dataclasses.replace(runner), runner.short, temperature=1, scope="after")
    return figures | {f"afterwards {name}": value for name, value in after.items()} | link(runner)


def _disk(runner: Runner) -> Figures:
    """How fast the disk gives the experts' prepared copy, and how many bytes a read has on average."""
    plan, config = runner.engine.plan, runner.engine.config
    if plan.expert_folder is None or config.moe is None:
        return {}
    files = sorted(plan.expert_folder.iterdir())[:_FILES_TO_TIME]
    size = sum(each.stat().st_size for each in files)
    return {"disk_gb_s": size / seconds_to_read(files) / 1e9, "read_mb": size / len(files) / config.moe.experts / 1e6}


def from_disk(runner: Runner) -> Figures:
    """Decoding, and then turns of three lengths in one conversation. Compare it with all experts in RAM."""
    figures = decoding(runner, runner.short, temperature=1)
    history = runner.prompt(min(LONG, runner.engine.plan.max_context // 2))
    history += runner.generate(history, 32, temperature=1).tokens

    def turn(length: int) -> dict[str, float]:
        history.extend(runner.prompt(length))
        result = runner.generate(history, 1, temperature=1)
        history.extend(result.tokens)
        return {f"first_token_s of {length}": result.prompt_seconds, f"reads of {length}": result.expert_disk_reads}

    for length in TURN_LENGTHS:
        figures |= runner.medians(functools.partial(turn, length))
    return figures | _disk(runner)


def _reading(*lengths: int) -> Callable[[Runner], Figures]:
    return lambda runner: {"tokens": [len(runner.generate(runner.prompt(length), 32).tokens) for length in lengths]}


class Case(NamedTuple):
    options: dict[str, Any]
    measure: Callable[[Runner], Figures]
    warm_up: Callable[[Runner], object] | None = None  # compiles what `measure` needs; by default, one run of it


def _nothing(_: Runner) -> Figures:
    return {}


def _as_a_server(runner: Runner) -> None:
    runner.engine.warm_up(time_drafts=False)


_PLAIN, _BATCH = {"spec": 1}, {"batch": 8, "max_context": SHORT + ROOM}
_SPLIT = {"layer_split": "auto", "split_device": 0}
_CUT_OTHERWISE = {"reuse": True, "prefill": 1000, "spec": 2}
_SMALL = {"vram_limit": "12GiB", "ngram_table": "disk", "max_context": "auto"}
_SERVED = _SMALL | {"batch": 2, "reuse": True}  # as `serve` loads it
CASES = {
    "step": Case(_PLAIN, steps),
    "round": Case({}, rounds),
    "round-on-48": Case({}, on_few_multiprocessors, warm_up=short_only),
    "top-p": Case({}, top_p),
    "schema": Case({}, under_schema),
    "hook": Case({}, hooked),
    "invariant": Case({}, one_arithmetic),
    "noinvariant": Case({"invariant": False}, short_only),
    "invariant-reuse": Case(_CUT_OTHERWISE, one_arithmetic, warm_up=_nothing),
    "split": Case(_SPLIT, short_only),
    "split-staged": Case(_SPLIT, staged),
    "disk-round": Case({"ngram_table": "disk"}, short_only),
    "python-drafter": Case({}, python_drafter),
    "worker": Case({"device_processes": "always"}, lambda runner: short_only(runner) | drafting(runner)),
    "draft": Case({}, drafting),
    "draft-by-step": Case({"draft_chain_batch": False}, drafting),
    "trace-step": Case(_PLAIN, traced, warm_up=compile_stages),
    "trace-round": Case({}, traced, warm_up=compile_stages),
    "disk": Case(_PLAIN | {"ngram_table": "disk"}, short_only),
    "cache": Case(_PLAIN | {"expert_cache": 4096}, cached),
    "small-card": Case(_SMALL, _reading(LONG, LONG), warm_up=_nothing),
    "small-card-speed": Case(_SMALL, lambda runner: sampled(runner) | short_turns(runner) | link(runner)),
    "small-card-widths": Case(_SMALL, held_widths, warm_up=_nothing),
    "small-card-fixed-width": Case(_SMALL | {"spec_adapt": False}, sampled),
    "agent": Case(_SERVED, agents_day, warm_up=_as_a_server),
    "experts-in-ram": Case(_SERVED, from_disk, warm_up=_as_a_server),
    "experts-from-disk": Case(_SERVED | {"ram_limit": "26GiB"}, from_disk, warm_up=_as_a_server),
    "agent-step": Case(_SERVED | _PLAIN, on_a_fresh_server),
    "small-ram": Case(_SMALL | {"vram_limit": "23GiB", "ram_limit": "28GiB"}, _reading(LONG), warm_up=_nothing),
    "longest": Case({"max_context": LONGEST, "reuse": True}, full_context, warm_up=_nothing),
    "batch": Case(_PLAIN | _BATCH, slots),
    "batch-mtp": Case(_BATCH | {"batch_mtp": True}, slots),
    "trace-batch": Case(_BATCH | {"batch_mtp": True}, traced_slots),
    "turn": Case({"reuse": True}, next_turn),
    "hash": Case({}, _nothing),
}
