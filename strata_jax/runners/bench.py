"""Wall time through the public API, on a full-size file with random weights or on any model.

    strata-jax bench --model flash-next|iq3|35b|PATH [--cases step,round] [--load kv=int8] [--out bench.json]

A step is one token of plain decoding. A round is verify, commit and three drafts. Each figure is a median with its
least and greatest value, after one run that warms up. Consecutive cases with the same options share an engine. Only
a process's first engine has a true start time and peak memory of its own, and its --vram-limit caps the later ones.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import resource
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from absl import flags

from strata_jax import Engine, StrataError
from strata_jax.files import check_output, user_path, write_text
from strata_jax.runners import provenance
from strata_jax.runners.bench_cases import CASES, LONG, ROOM, SHORT, Figures, Runner
from strata_jax.runners.command_line import Command, input_paths, named_values
from strata_jax.runners.runner import JSON_REPORT
from strata_jax.runners.synth_gguf import generate
from strata_jax.runners.synth_presets import PRESETS

_WARM_UP_SEED = 2  # other prompts than the measured ones and the hash's, which reuse would find again


class Turns:
    """Benchmarks that lock one file load and compile at the same time, and each measures with the machine to itself."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("ab")
        except OSError as error:
            raise StrataError(f"cannot open {path} for --turns: {error.strerror}") from error
        self.share()

    def share(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def wait_until_alone(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def close(self) -> None:
        self._file.close()


def load(model: Path, options: Mapping[str, Any]) -> Engine:
    common = {"spec": 4, "spec_min_p": 0, "suffix_draft": 0, "reuse": False, "max_context": LONG + ROOM}
    return Engine.load(model, **common | dict(options))


def memory(engine: Engine) -> Figures:
    plan, device = engine.plan, engine.plan.stages[0].device
    return {
        "device peak_gb": (device.device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9,
        "device planned_gb": plan.total(device.name) / 1e9,
        "state_gb": sum(use.bytes for use in plan.uses if use.what.startswith(("state", "pool"))) / 1e9,
        "host peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "host planned_gb": plan.total("host") / 1e9,
        "expert_slots": plan.expert_slots,
    }


def run_cases(runner: Runner, names: Sequence[str], turns: Turns, began: float) -> Iterator[tuple[str, Figures]]:
    """Each case gets a copy of `runner`, with a folder of its own under that one's `trace`."""
    warming = dataclasses.replace(runner, repeats=1, trace=runner.trace / "warm-up", seed=_WARM_UP_SEED)
    warming.generate(warming.prompt(warming.short), 1)
    common: Figures = {"start_s": time.time() - began, "hash": warming.stream_hash()}
    for name in names:
        warm_up = CASES[name].warm_up or CASES[name].measure
        warm_up(warming)
    turns.wait_until_alone()
    for name in names:
        figures = CASES[name].measure(dataclasses.replace(runner, trace=runner.trace / name))
        yield name, common | figures | memory(runner.engine)


def show(name: str, figures: Figures) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "{median:.5g} ({min:.5g} to {max:.5g})".format(**value)
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "\n".join(f"{name:24}{label:48}{text(value)}" for label, value in figures.items())


def main(_: Sequence[str]) -> None:
    options, began = flags.FLAGS, psutil.Process().create_time()
    if unknown := set(options.cases) - set(CASES):
        raise StrataError(f"no case {min(unknown)!r}; there are {', '.join(CASES)}")
    if options.out:
        check_output(options.out, JSON_REPORT, input_paths("out"))
    more = named_values(options.load)
    as_text = {name: str(value) for name, value in more.items()}
    report: Figures = {"model": Path(options.model).name, "load": as_text, "jax": jax.__version__}
    report |= provenance.record() | {"cases": {}}
    print(provenance.sentence(), flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Turns(user_path(options.turns or f"{folder}/turns"))) as turns,
    ):
        model, traces = user_path(options.model), user_path(options.traces or folder)
        if options.model in PRESETS:
            model, began = generate(options.model, Path(folder) / "model.gguf"), time.time()
        for shared, names in itertools.groupby(options.cases, lambda name: CASES[name].options):
            turns.share()
            with load(model, shared | more) as engine:
                device = jax.devices()[0]
                report |= {"card": device.device_kind, "runtime": device.client.platform_version}
                runner = Runner(engine, options.repeats, traces, short=options.prompt_tokens)
                for name, figures in run_cases(runner, list(names), turns, began):
                    report["cases"][name] = figures
                    print(show(name, figures), flush=True)
                    if options.out:
                        write_text(options.out, json.dumps(report, indent=1), JSON_REPORT)
            began = time.time()


def define_flags() -> None:
    flags.DEFINE_string("model", None, f"A GGUF, or a preset to generate: {', '.join(PRESETS)}.")
    flags.DEFINE_list("cases", ["step", "round"], f"Any of {', '.join(CASES)}.")
    flags.DEFINE_list("load", [], "More options for every case, such as expert_cache=80,kv=int8.")
    flags.DEFINE_string("traces", None, "A folder that keeps the traces of the trace cases.")
    flags.DEFINE_integer("repeats", 3, "Timed runs of each figure.", lower_bound=1)
    flags.DEFINE_integer("prompt_tokens", SHORT, "Tokens of a short prompt. A CPU wants fewer.", lower_bound=1)
    flags.DEFINE_string("turns", None, "A lock file. Benchmarks that share it load at once, and measure one at a time.")
    flags.DEFINE_string("out", None, "A JSON file for the results.")


COMMAND = Command(__doc__, main, define_flags, required=["model"])
