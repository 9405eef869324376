"""Compare the two ways in which a split model fills its drafter's prompt K/V: batched, and window by window.

    python -m experiments.split_mtp_batch_parity --model M --out DIR [--layer-split 24] [--split-device 0]

The batched pass runs before and after the other, so the gap between its two arms shows the noise. Drafts may differ
between the passes; the exit status is 1 if a token or a log-probability does. Writes DIR/report.md and DIR/logs/.
"""

import statistics
from pathlib import Path

from absl import flags

from strata_jax import StrataError
from strata_jax.runners import runner
from strata_jax.runners.parity.matrix import detect_rig
from strata_jax.runners.parity.runs import Runs, Variant, Worker, Workload, log_of, stream_hash, verdict

_ARMS = {"batched": "1", "by-window": "0", "batched-again": "1"}  # STRATA_SPLIT_MTP_BATCH
_COLUMNS = ("arm", "the engine's log", "stream hash", "drafts accepted", "prompt tok/s", "decode tok/s", "verdict")
_LOGGED = "drafter's prompt K/V: "


def _speeds(runs: Runs) -> tuple[float, float]:
    warm = runs.results[1:]
    return (
        statistics.median(each.prompt_tokens / each.prompt_seconds for each in warm),
        statistics.median(each.tokens_per_second for each in warm),
    )


def _measures(runs: Runs, control: Runs, out: Path) -> list[str]:
    if runs.crash or control.crash:
        return ["-"] * 5
    lines, first = log_of(runs.variant, out).read_text(encoding="utf-8").splitlines(), runs.results[0]
    return [
        next(line.removeprefix(_LOGGED) for line in lines if line.startswith(_LOGGED)),
        stream_hash(first),
        f"{first.drafts_accepted}/{first.drafts_offered}",
        *(f"{own:.1f} ({own / other:.2f}x)" for own, other in zip(_speeds(runs), _speeds(control), strict=True)),
    ]


def compare_passes(
    model: str,
    load: runner.Load,
    out: Path,
    *,
    prompt_tokens: int,
    max_new: int,
    temperature: float,
    seed: int,
    repeats: int,
    fresh_processes: bool,
) -> bool:
    load = {"layer_split": "auto"} | load | {"suffix_draft": 0}  # only the head's drafts depend on the pass
    workload = Workload(model, load, prompt_tokens, max_new, temperature, seed, repeats)
    with Worker(fresh_processes) as worker:
        rig = worker.call(detect_rig, workload)
        if not rig.has_head:
            raise StrataError("there is no drafter to fill: this needs a draft head (--mtp) and --spec 2 or more")
        variants = [Variant(name, {}, "batched", {"STRATA_SPLIT_MTP_BATCH": value}) for name, value in _ARMS.items()]
        arms = [worker.run(workload, each, out) for each in variants]
    rows = [[runs.variant.name, *_measures(runs, arms[0], out), verdict(runs, arms[0])] for runs in arms]
    runner.publish(
        out,
        "# The drafter's prompt K/V on a layer split",
        str(rig),
        str(workload),
        runner.markdown_table(_COLUMNS, rows),
        "Speeds are medians over the repeats after the first. A ratio no further from 1 than batched-again's is noise.",
    )
    return all(row[-1] == "PASS" for row in rows)


if __name__ == "__main__":
    flags.DEFINE_integer("prompt_tokens", 2056, "Length of the prompt.", lower_bound=16)
    flags.DEFINE_integer("max_new", 64, "Tokens to generate.", lower_bound=2)
    flags.DEFINE_float("temperature", 0.8, "0 is greedy.")
    flags.DEFINE_integer("seed", 7, "Seed of the sampling noise.")
    flags.DEFINE_integer("repeats", 4, "Runs of each arm. The first compiles and is not timed.", lower_bound=2)
    flags.DEFINE_bool("fresh_processes", True, "A new process for each arm. Sharing one is quicker.")
    runner.run(compare_passes, sets=("draft_device", "auto_roles", "suffix_draft", "reuse"))
