"""What the runners that load a model share: their command line, and how they write their results."""

import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import jax
from absl import app, flags, logging

from strata_jax import Engine, StrataError
from strata_jax.cli.flags import flags_of
from strata_jax.files import atomic_path, write_text
from strata_jax.options import LoadOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Load = dict[str, Any]  # keywords of `Engine.load`


def run(work: Callable[..., bool | None], *, sets: Collection[str] = ()) -> None:
    """Call `work(model, load, out, ...)`, filling its other parameters from the flags of the same names.

    `load` holds the load flags that were given; those that the runner `sets` itself are not offered. The exit status is
    1 if `work` returns False, and 2 after a user's mistake.
    """
    own: dict[str, Any] = {"module_name": sys.argv[0]}  # so that --help lists them
    flags.DEFINE_string("model", None, "A GGUF (any shard), a Hugging Face folder or a hub id.", **own)
    flags.DEFINE_string("out", None, "A folder for the results.", **own)
    offered = {name: flag for name, flag in flags_of(LoadOptions).items() if name not in sets}
    for name, flag in offered.items():
        flag.kind.value(name, None, flag.help, **own)

    def main(_: Sequence[str]) -> None:
        logging.set_verbosity(logging.WARNING)
        given = flags.FLAGS.flag_values_dict()
        load = {name: given[name] for name in offered if given[name] is not None}
        try:
            LoadOptions.of(**load)
            given |= {"load": load, "out": make_folder(given["out"])}
            passed = work(**{name: given[name] for name in inspect.signature(work).parameters})
        except StrataError as error:
            _refuse(error)
        sys.exit(1 if passed is False else 0)

    app.run(main, flags_parser=_parse)


def _refuse(cause: object) -> NoReturn:
    print(f"error: {cause}", file=sys.stderr)
    sys.exit(2)


def _parse(argv: list[str]) -> list[str]:
    """--max-new is --max_new. absl's own parser would exit with 1, which here means that a check failed."""
    spelled = [re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), each) for each in argv]
    try:
        rest = flags.FLAGS(spelled)
    except flags.Error as error:
        _refuse(error)
    if rest[1:]:
        _refuse(f"unexpected argument {rest[1]!r}")
    if missing := [f"--{name}" for name in ("model", "out") if not flags.FLAGS[name].value]:
        _refuse(f"give {' and '.join(missing)}")
    return rest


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
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    print(text)
    write_text(out / "report.md", text)


def write_json(path: Path, values: Any) -> None:
    write_text(path, json.dumps(values, indent=1) + "\n")


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise StrataError("the plot needs matplotlib: pip install -e '.[notebooks]'") from error
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=110)
