"""Check on this machine that placement never changes a token or a log-probability.

    strata-jax placement-test --model M --out DIR [--cpu-devices 3] [--variants V4,split-same,cache-min]

Runs one request under every placement that the rig allows, compares each run with plain decoding, and writes
DIR/report.md and DIR/logs/. The exit status is 1 if a stream differs or a run crashes.
"""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import flags

from strata_jax.runners import runner
from strata_jax.runners.parity.matrix import Skipped, build_matrix, detect_rig, select
from strata_jax.runners.parity.runs import Runs, Variant, Worker, Workload, spell, stream_hash, verdict

_COLUMNS = ("variant", "stream hash", "slots", "misses", "drafts accepted", "drafting ms/round", "tok/s", "verdict")
_CHUNK = 128  # so that a short prompt is still several chunks, which can overlap


def _measures(runs: Runs) -> list[str]:
    if runs.crash:
        return ["-"] * 6
    first, timed = runs.results[0], runs.timed
    return [
        " ".join(dict.fromkeys(map(stream_hash, runs.streams))),
        str(first.expert_slots or "-"),
        str(first.expert_misses or "-"),
        f"{first.drafts_accepted}/{first.drafts_offered}" if first.drafts_offered else "-",
        f"{1e3 * timed.draft_seconds / timed.rounds:.2f}" if timed else "-",
        f"{runs.results[-1].tokens_per_second:.1f}",
    ]


def _slots_gained(done: Mapping[str, Runs]) -> str:
    counts = [done[name].results[0].expert_slots for name in ("V0", "V1") if name in done and done[name].results]
    if len(counts) < 2 or not counts[0]:
        return ""
    return f"Moving the drafter gained {counts[1] - counts[0]} expert slots: {counts[0]} in V0, {counts[1]} in V1."


def _skipped(matrix: Sequence[Variant | Skipped]) -> str:
    by_reason = collections.defaultdict(list)
    for each in matrix:
        if isinstance(each, Skipped):
            by_reason[each.reason].append(each.name)
    return "\n".join(f"- Skipped {', '.join(names)}: {reason}." for reason, names in by_reason.items())


def check_placements(
    model: str,
    load: runner.Load,
    out: Path,
    *,
    prompt_tokens: int,
    max_new: int,
    temperature: float,
    seed: int,
    repeats: int,
    cache_sizes: Sequence[str],
    variants: Sequence[str],
    fresh_processes: bool,
) -> bool:
    workload = Workload(model, {"prefill": _CHUNK} | load, prompt_tokens, max_new, temperature, seed, repeats)
    with Worker(fresh_processes) as worker:
        rig = worker.call(detect_rig, workload)
        matrix = select(build_matrix(rig, cache_sizes), variants)
        done = {each.name: worker.run(workload, each, out) for each in matrix if isinstance(each, Variant)}
    verdicts = {name: verdict(runs, done[runs.variant.baseline]) for name, runs in done.items()}
    totals = collections.Counter(each.partition(":")[0] for each in verdicts.values())
    hashes = {stream_hash(result) for runs in done.values() for result in runs.streams}
    runner.publish(
        out,
        "# Placement test",
        str(rig),
        str(workload),
        runner.markdown_table(_COLUMNS, ([name, *_measures(runs), verdicts[name]] for name, runs in done.items())),
        "Misses and drafts are the first run's. tok/s is the last repeat's, whose expert cache has seen the request. "
        "Drafting is timed in one more run.",
        runner.markdown_table(("variant", "flags"), ((name, spell(runs.variant.load)) for name, runs in done.items())),
        _skipped(matrix),
        _slots_gained(done),
        f"**{totals['PASS']} PASS / {totals['FAIL']} FAIL / {totals['CRASH']} CRASH.** Distinct hashes: {len(hashes)}.",
    )
    return totals["PASS"] == len(done)


def define_flags() -> None:
    flags.DEFINE_integer("prompt_tokens", 2 * _CHUNK + 8, "Length of the prompt.", lower_bound=1)
    flags.DEFINE_integer("max_new", 60, "Tokens to generate.", lower_bound=2)
    flags.DEFINE_float("temperature", 0.8, "0 is greedy. Above it, even random weights accept some drafts.")
    flags.DEFINE_integer("seed", 7, "Seed of the sampling noise.")
    flags.DEFINE_integer("repeats", 2, "Runs of each variant. The first includes compiling.", lower_bound=1)
    flags.DEFINE_list("cache_sizes", ["min", "25%", "50%"], "Expert slots: min, a number, or a share of V0's.")
    flags.DEFINE_list("variants", [], "Run only these, and plain decoding. Default: all that the rig allows.")
    flags.DEFINE_bool("fresh_processes", True, "A new process for each variant. Sharing one is quicker.")


_PLACEMENT = ("main_device", "draft_device", "auto_roles", "layer_split", "split_device", "expert_cache")
_VARIED = (*_PLACEMENT, "device_processes", "draft_chain_batch", "draft_prefill_parallel", "reuse")
COMMAND = runner.command(check_placements, sets=_VARIED, define_flags=define_flags)
