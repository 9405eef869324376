"""What the runners that load a model share: their command line, and how they write their results."""

import inspect
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import jax
from absl import flags

from strata_jax import Engine, StrataError
from strata_jax.files import FileKind, atomic_path, check_output, write_text
from strata_jax.flags import flags_of
from strata_jax.options import LoadOptions
from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command, input_paths

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Load = dict[str, Any]  # keywords of `Engine.load`

REPORT = FileKind("a runner's report", rb".*\nMade by commit ")
JSON_REPORT = FileKind("a runner's report", rb'\{.*"versions":\s*\{\s*"strata-jax"')
PLOT = FileKind("a plot", rb"(\x89PNG|%PDF|<\?xml).*Matplotlib")
_REPORT_NAME = "report.md"


def command(
    work: Callable[..., bool | None], *, sets: Collection[str] = (), define_flags: Callable[[], None] = lambda: None
) -> Command:
    """A command that calls `work(model, load, out, ...)`, filling its other parameters from the flags of those names.

    `load` holds the load flags that were given; those that the runner `sets` itself are not offered. The exit status is
    1 if `work` returns False, and 2 after a user's mistake.
    """
    offered = {name: flag for name, flag in flags_of(LoadOptions).items() if name not in sets}

    def define_all_flags() -> None:
        flags.DEFINE_string("model", None, "A GGUF (any shard), a Hugging Face folder or a hub id.")
        flags.DEFINE_string("out", None, "A folder for the results.")
        define_flags()
        for name, flag in offered.items():
            flag.kind.value(name, None, flag.help)

    def main(_: Sequence[str]) -> bool | None:
        given = flags.FLAGS.flag_values_dict()
        load = {name: given[name] for name in offered if given[name] is not None}
        LoadOptions.of(**load)
        given |= {"load": load, "out": make_folder(given["out"])}
        check_output(given["out"] / _REPORT_NAME, REPORT, input_paths("out"))
        return work(**{name: given[name] for name in inspect.signature(work).parameters})

    return Command(work.__globals__["__doc__"], main, define_all_flags, required=("model", "out"), logger=__package__)


def run(work: Callable[..., bool | None], *, sets: Collection[str] = ()) -> NoReturn:
    """Run `command` as a script, which has defined its own flags."""
    command(work, sets=sets).run_as_script()


def make_folder(path: str | os.PathLike[str]) -> Path:
    path = os.path.expanduser(path)
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise StrataError(f"cannot make the folder {path}: {error.strerror}") from error
    return Path(path)


def describe_setup(engine: Engine) -> str:
    return f"{engine.name} on {engine.plan.stages[0].device.kind}, jax {jax.__version__}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def publish(out: Path, *paragraphs: str) -> None:
    """Print the report, and keep it as report.md."""
    text = "\n\n".join(filter(None, [*paragraphs, provenance.sentence()])) + "\n"
    print(text)
    write_text(out / _REPORT_NAME, text, REPORT)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({**values, **provenance.record()}, indent=1) + "\n", JSON_REPORT)


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise StrataError("the plot needs matplotlib: pip install 'strata-jax[notebooks]'") from error
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    with atomic_path(path, PLOT) as temporary:
        figure.savefig(temporary, dpi=110)
