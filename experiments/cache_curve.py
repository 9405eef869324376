"""Plot the expert cache's hit rate against its size, on a model's real routing.

    python -m experiments.cache_curve --model ibm-granite/granite-3.1-1b-a400m-instruct --out DIR

The model answers some questions once, and its routing is replayed through caches of each size. The first half of the
answers warms each cache and teaches the fixed profile; hits are counted on the second half. --policy MODULE:NAME
adds a policy of your own. A second table has the reads from disk that remain if RAM holds only some of the others.
Writes DIR/report.md, cache_curve.json and cache_curve.png.
"""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from absl import flags
from tqdm.auto import tqdm

from experiments.cache_policies import (
    Request,
    fixed_profile,
    least_recently_used,
    optimum,
    replay,
    replay_levels,
    requests_of,
)
from pallas_kernels.expert_cache import Policy
from strata_jax import Engine, StrataError
from strata_jax.placement.expert_policies import POLICIES, check_policy
from strata_jax.runners import runner, texts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {"fixed": "fixed profile", "optimum": "offline optimum"}
_SHARE_ON_DEVICE, _SHARES_IN_RAM = 1 / 6, (0.2, 0.4, 0.6)


def hit_rates(earlier: Sequence[Request], scored: Sequence[Request], slots: int) -> dict[str, float]:
    hits = {
        "lru": least_recently_used([*earlier, *scored], slots)[len(earlier) :],
        "fixed": fixed_profile(scored, slots, earlier),
        "optimum": optimum(scored, slots),
    }
    return {policy: sum(each) / sum(map(len, scored)) for policy, each in hits.items()}


def disk_reads(
    earlier: Sequence[Request], scored: Sequence[Request], slots: int, ram_slots: int, experts: int
) -> dict[str, int]:
    """By policy. Two ideal exclusive levels hold what one LRU cache of their joint size would."""
    requests, skipped = [*earlier, *scored], len(earlier)
    reads = {
        name: sum(replay_levels(policy, requests, slots, experts, ram_slots).disk_reads[skipped:])
        for name, policy in POLICIES.items()
    }
    ideal_hits = sum(least_recently_used(requests, slots + ram_slots)[skipped:])
    return reads | {"ideal exclusive LRU": sum(map(len, scored)) - ideal_hits}


def _imported(name: str) -> Policy:
    """MODULE:NAME, of a policy or its class."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise StrataError(f"--policy {name}: {error}") from error
    return found() if isinstance(found, type) else found


def draw(axes: "Axes", curve: dict[str, Any]) -> None:
    sizes, total = [point["slots"] for point in curve["points"]], curve["experts"]
    for name in curve["policies"]:
        rates = [100 * point[name] for point in curve["points"]]
        axes.plot(sizes, rates, marker="o", markersize=3, label=_LABELS.get(name, name))
    axes.axvline(curve["experts_per_token"], color="grey", linestyle=":", label="experts that one token uses")
    axes.set(xlabel=f"slots, for {total} experts", ylabel="hits, %", xlim=(0, total), ylim=(-2, 102))
    axes.set_title(f"{curve['model']}, {curve['scored_tokens']} tokens")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def measure_curve(
    model: str,
    load: runner.Load,
    out: Path,
    *,
    questions: str | None,
    max_new: int,
    points: int,
    policy: Sequence[str] = (),
) -> None:
    chats, figure = texts.chats(questions), runner.new_figure(7, 4.5)
    policies = {name: POLICIES[name] for name in ("ema", "lfru")} | {name: _imported(name) for name in policy}
    if len(chats) < 2:
        raise StrataError("--questions needs at least two lines: one to learn from and one to count on")
    with Engine.load(model, **({"spec": 1, "suffix_draft": 0} | load)) as engine:
        moe, layers = engine.config.moe, engine.config.layers
        if moe is None:
            raise StrataError(f"{engine.name} has no experts")
        for each in policies.values():
            check_policy(each, layers, moe.experts)
        answering = tqdm(chats, "answering", disable=None)
        results = [engine.chat(chat, max_new_tokens=max_new, record=True) for chat in answering]
        least = min(moe.experts, engine.plan.window_rows * moe.used)
    half, total = len(results) // 2, layers * moe.experts
    earlier, scored = requests_of(results[:half]), requests_of(results[half:])
    sizes = sorted({max(least, round(size)) for size in np.linspace(0, total, points)})

    def replayed(policy: Policy, slots: int) -> float:
        return sum(replay(policy, [*earlier, *scored], slots, moe.experts)[len(earlier) :]) / sum(map(len, scored))

    rates = {
        slots: {name: replayed(each, slots) for name, each in policies.items()} | hit_rates(earlier, scored, slots)
        for slots in tqdm(sizes, "replaying", disable=None)
    }
    names = list(rates[total])
    tokens = sum(len(result.tokens) for result in results[half:])
    curve = {"model": engine.name, "experts": total, "experts_per_token": layers * moe.used, "scored_tokens": tokens}
    curve["policies"] = names
    curve["points"] = [{"slots": slots, **each} for slots, each in rates.items()]
    on_device = max(least, round(_SHARE_ON_DEVICE * total))
    by_ram = {
        in_ram: {name: n / tokens for name, n in disk_reads(earlier, scored, on_device, in_ram, moe.experts).items()}
        for in_ram in (max(moe.experts, round(share * total)) for share in _SHARES_IN_RAM)
    }
    curve["disk_reads"] = [{"slots": on_device, "ram_slots": in_ram, **each} for in_ram, each in by_ram.items()]
    runner.write_json(out / "cache_curve.json", curve)
    draw(figure.subplots(), curve)
    runner.save_figure(figure, out / "cache_curve.png")
    rows = ([slots, *(f"{rate:.1%}" for rate in each.values())] for slots, each in rates.items())
    runner.publish(
        out,
        "# Hit rate against cache size",
        f"{runner.describe_setup(engine)}. Counted on {tokens} tokens, in the last {len(results) - half} answers.",
        runner.markdown_table(["slots", *(_LABELS.get(name, name) for name in names)], rows),
        f"Experts read from disk for a token, with {on_device} slots on the device:",
        runner.markdown_table(
            ["slots in RAM", *next(iter(by_ram.values()))],
            ([in_ram, *(f"{reads:.2f}" for reads in each.values())] for in_ram, each in by_ram.items()),
        ),
    )


if __name__ == "__main__":
    flags.DEFINE_string("questions", None, "A text file with a question on each line. Default: eight of ours.")
    flags.DEFINE_integer("max_new", 64, "The most tokens in an answer.", lower_bound=1)
    flags.DEFINE_integer("points", 25, "Cache sizes to replay, evenly spaced.", lower_bound=2)
    flags.DEFINE_multi_string("policy", [], "A policy of your own, or its class, as MODULE:NAME.")
    runner.run(measure_curve)
