"""Turn a GPU trace into a table of time and launches, by stage and by kernel, and a timeline picture.

    strata-jax generate --model M --prompt "..." --profile TRACE
    python -m strata_jax.runners.profile_round TRACE [--picture timeline.png]

The table covers the steady rounds: those after the last prompt chunk, less the first two and the last.
"""

import collections
import itertools
import re
from collections.abc import Sequence

from absl import flags

from strata_jax.errors import StrataError
from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command
from strata_jax.runners.runner import save_figure
from strata_jax.runners.traces import Event, device_events

STAGES = {  # by the program that launched a kernel
    "jit_receive_inputs": "open",
    "jit_open_window": "open",
    **dict.fromkeys(["jit_pack", "jit_unpack", "jit_post_arrays", "jit_receive_arrays"], "hand-off"),
    "jit_verify": "verify",
    "jit_commit": "commit",
    "jit_propose": "draft chain",
    "jit_draft_chain": "draft chain",  # in traces of version 0.1
    "jit_draft_once": "draft chain",
    "jit_draft_fill": "draft fill",
    "jit_score_strips": "draft chain",
    "jit_conclude": "propose",
    "jit_post_output": "propose",
    "jit_layer": "read prompt",
}


def stage_of(event: Event) -> str:
    if event.name.startswith(("assign_slots", "exchange_slots", "expert_fetch", "expert_stage")):
        return "expert fetch"
    return STAGES.get(event.program, "hand-off" if event.name.startswith("Memcpy") else "other")


def kernel_of(event: Event) -> str:
    """Our kernels by name; XLA's fusions, which are numbered, by kind."""
    return re.sub(r"(_mosaic_gpu_kernel)?([_.]\d+)*$", "", event.name)[:40]


def steady_rounds(events: Sequence[Event]) -> list[list[Event]]:
    rounds: list[list[Event]] = []
    for event in events:
        stage = stage_of(event)
        if stage == "read prompt":
            rounds = []
        elif stage == "open" and (not rounds or any(stage_of(each) == "verify" for each in rounds[-1])):
            rounds.append([])
        if rounds:
            rounds[-1].append(event)
    if len(rounds) < 4:
        raise StrataError(f"the trace has {len(rounds)} rounds on a GPU's kernels; the table needs at least 4")
    return rounds[2:-1]


def idle_share(events: Sequence[Event]) -> float:
    """Of the time from the first event's start to the last one's end."""
    idle, reached = 0.0, events[0].start_us
    for event in events:
        idle += max(0.0, event.start_us - reached)
        reached = max(reached, event.start_us + event.duration_us)
    return idle / (reached - events[0].start_us)


def without_host_gaps(events: Sequence[Event]) -> list[Event]:
    """Move each program up to the end of the one before. In a trace the host is slow, and sends each by itself."""
    moved, shift = [events[0]], 0.0
    for before, event in itertools.pairwise(events):
        if event.program != before.program:
            shift += max(0.0, event.start_us - before.start_us - before.duration_us)
        moved.append(event._replace(start_us=event.start_us - shift))
    return moved


def table(rounds: Sequence[Sequence[Event]]) -> str:
    events = [event for each in rounds for event in each]
    by_stage: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for event in events:
        by_stage[stage_of(event)][kernel_of(event)].append(event.duration_us)

    def line(label: str, times: Sequence[float]) -> str:
        return (
            f"{label:44}{len(times) / len(rounds):10.1f}{sum(times) / len(rounds):12.1f}{sum(times) / len(times):10.1f}"
        )

    lines = [f"{'per round':44}{'launches':>10}{'us':>12}{'us each':>10}"]
    for stage, kernels in by_stage.items():
        lines.append(line(stage, [time for times in kernels.values() for time in times]))
        lines += [line("  " + name, times) for name, times in sorted(kernels.items(), key=lambda item: -sum(item[1]))]
    span = (events[-1].start_us + events[-1].duration_us - events[0].start_us) / len(rounds)
    lines.append(line("all", [event.duration_us for event in events]))
    lines.append(
        f"{len(rounds)} rounds of {span:.0f} us; idle {idle_share(events):.1%}, "
        f"or {idle_share(without_host_gaps(events)):.1%} without the gaps between programs"
    )
    return "\n".join(lines)


def draw(rounds: Sequence[Sequence[Event]], path: str) -> None:
    """One round, with a line for each of our kernels and one for all of XLA's, coloured by stage."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    events = without_host_gaps(rounds[0])
    colours = {stage: f"C{i}" for i, stage in enumerate(dict.fromkeys(map(stage_of, events)))}
    bars = collections.defaultdict(list)
    for event in events:
        label = kernel_of(event) if "mosaic" in event.name else "XLA and copies"
        bars[label, stage_of(event)].append(((event.start_us - events[0].start_us) / 1e3, event.duration_us / 1e3))
    labels = list(dict.fromkeys(label for label, _ in bars))
    figure = Figure(figsize=(13, 1.5 + 0.28 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for (label, stage), spans in bars.items():
        axes.broken_barh(spans, (labels.index(label) - 0.4, 0.8), facecolors=colours[stage], linewidth=0, snap=False)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(
        xlabel="ms",
        title="One round on the GPU, without the gaps between programs",
        ylim=(len(labels) - 0.5, -0.5),
        xmargin=0.005,
    )
    figure.legend(
        handles=[Patch(color=colour, label=stage) for stage, colour in colours.items()], loc="outside right upper"
    )
    save_figure(figure, path)


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 1:
        raise StrataError("give the folder of a trace")
    rounds = steady_rounds(device_events(arguments[0]))
    print(table(rounds))
    print(provenance.sentence())
    if flags.FLAGS.picture:
        draw(rounds, flags.FLAGS.picture)


def define_flags() -> None:
    flags.DEFINE_string("picture", None, "A PNG file for the timeline.")


COMMAND = Command(__doc__, main, define_flags, takes_arguments=True)

if __name__ == "__main__":
    COMMAND.run_as_script()
