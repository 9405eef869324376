"""Measure acceptance by draft position, and speed, over window size, min-p and temperature.

    python -m experiments.spec_sweep --model M --out DIR [--specs 2,4,8] [--min-ps 0,0.5] [--temperatures 0,1]

Plain decoding (spec 1) is always measured too. Suffix drafts are off unless --suffix-draft is given, so the figures
are the draft head's. Writes DIR/report.md, spec_sweep.json and spec_sweep.png.
"""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from absl import flags
from tqdm.auto import tqdm

from strata_jax import Engine, StrataError
from strata_jax.options import GenerateOptions, LoadOptions
from strata_jax.runners import runner, texts
from strata_jax.runners.acceptance import COLUMNS, Acceptance

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Setting(NamedTuple):
    temperature: float
    spec: int
    min_p: float


def draw(figure: "Figure", measured: Mapping[Setting, Acceptance], title: str) -> None:
    """A colour for each temperature and a line style for each min-p."""
    positions, rounds, speed = figure.subplots(1, 3)
    temperatures, specs = sorted({each.temperature for each in measured}), sorted({each.spec for each in measured})
    min_ps = sorted({each.min_p for each in measured if each.spec > 1})
    for colour, temperature in enumerate(temperatures):
        for min_p, dashes in zip(min_ps, itertools.cycle(["-", "--", ":", "-."])):
            line = [measured[Setting(temperature, spec, min_p if spec > 1 else 0.0)] for spec in specs]
            style = {"color": f"C{colour}", "linestyle": dashes, "marker": "o", "markersize": 4}
            shares, label = line[-1].shares, f"temperature {temperature:g}, min-p {min_p:g}"
            positions.plot(range(1, len(shares) + 1), [100 * each for each in shares], label=label, **style)
            rounds.plot(specs, [each.tokens_per_round for each in line], **style)
            speed.plot(specs, [each.tokens_per_second for each in line], **style)
    positions.set(xlabel=f"draft position, at spec {specs[-1]}", ylabel="accepted, % of offered", ylim=(-2, 102))
    positions.locator_params("x", integer=True, min_n_ticks=1)
    rounds.set(xlabel="spec", ylabel="tokens per round", xticks=specs)
    speed.set(xlabel="spec", ylabel="tok/s", xticks=specs, ylim=(0, None))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    figure.suptitle(title)


def sweep(
    model: str,
    load: runner.Load,
    out: Path,
    *,
    specs: Sequence[str],
    min_ps: Sequence[str],
    temperatures: Sequence[str],
    questions: str | None,
    max_new: int,
) -> None:
    chats, figure = texts.chats(questions), runner.new_figure(12, 4.2)
    checked = [LoadOptions.of(spec=spec, spec_min_p=min_p) for spec in specs for min_p in min_ps]
    windows = sorted({(each.spec, each.spec_min_p) for each in checked if each.spec > 1})
    heats = sorted({GenerateOptions.of(temperature=each).temperature for each in temperatures})
    if not windows or not heats:
        raise StrataError("give a --specs value of 2 or more, and at least one of --min-ps and of --temperatures")
    measured = {}
    for spec, min_p in tqdm([*windows, (1, 0.0)], "settings", disable=None):
        own = {"spec": spec, "spec_min_p": min_p, "reuse": False} | ({} if spec > 1 else {"suffix_draft": 0})
        with Engine.load(model, **({"suffix_draft": 0} | load | own)) as engine:
            if spec > 1 and engine.plan.draft_device is None:
                raise StrataError(f"{engine.name} has no draft head; give one with --mtp")
            for temperature in heats:
                engine.chat(chats[0], max_new_tokens=2, temperature=temperature, ignore_eos=True)  # compiles
                results = [
                    engine.chat(chat, max_new_tokens=max_new, temperature=temperature, seed=seed)
                    for seed, chat in enumerate(chats)
                ]
                measured[Setting(temperature, spec, min_p)] = Acceptance.of(results)
    measured, setup = dict(sorted(measured.items())), runner.describe_setup(engine)
    points = [setting._asdict() | each._asdict() for setting, each in measured.items()]
    runner.write_json(out / "spec_sweep.json", {"setup": setup, "max_new": max_new, "points": points})
    draw(figure, measured, setup)
    runner.save_figure(figure, out / "spec_sweep.png")
    rows = ([*(f"{value:g}" for value in setting), *each.cells()] for setting, each in measured.items())
    runner.publish(
        out,
        "# Drafting",
        f"{setup}. {len(chats)} answers of up to {max_new} tokens for each row.",
        runner.markdown_table(["temperature", "spec", "min-p", *COLUMNS], rows),
    )


if __name__ == "__main__":
    flags.DEFINE_list("specs", ["2", "4", "8"], "Window sizes.")
    flags.DEFINE_list("min_ps", ["0", "0.5"], "Values of --spec-min-p.")
    flags.DEFINE_list("temperatures", ["0", "1"], "Sampling temperatures.")
    flags.DEFINE_string("questions", None, "A text file with a question on each line. Default: eight of ours.")
    flags.DEFINE_integer("max_new", 64, "The most tokens in an answer.", lower_bound=2)
    runner.run(sweep, sets=("spec", "spec_min_p", "reuse"))
