"""A runner's command line: absl flags in both spellings, flagfiles, help and the exit status."""

import dataclasses
import logging
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from absl import app, flags
from absl import logging as absl_logging

from strata_jax.errors import StrataError
from strata_jax.flagfile import expand_flagfiles
from strata_jax.options import flag_name

_HELP = {"--help", "-h", "--helpshort"}
_CHECK_FAILED, _MISTAKE = 1, 2


def own_flags() -> dict[str, flags.Flag[Any]]:
    """The running command's flags, without those that libraries define."""
    return {
        flag.name: flag
        for module, defined in flags.FLAGS.flags_by_module_dict().items()
        if module == sys.argv[0] or module.startswith("strata_jax.")
        for flag in defined
    }


def named_values(items: Sequence[str]) -> dict[str, Any]:
    """From a list flag such as layers=8,kv=int8,invariant=true."""
    switches = {"true": True, "false": False}
    pairs = (item.partition("=") for item in items)
    return {
        name.replace("-", "_"): int(value) if value.isdecimal() else switches.get(value.lower(), value)
        for name, _, value in pairs
    }


@dataclasses.dataclass(frozen=True)
class Command:
    about: str | None  # the head of its help
    main: Callable[[Sequence[str]], bool | None]  # takes the positional arguments; False means that a check failed
    define_flags: Callable[[], None] = lambda: None  # absl's flags are global, so an import must define none
    required: Sequence[str] = ()
    takes_arguments: bool = False
    logger: str = "strata_jax"  # the one whose progress is shown

    def run(self, words: Sequence[str]) -> int:
        """As a command of `strata-jax`, which reports a `StrataError` itself. Returns the exit status."""
        before = set(flags.FLAGS)
        self.define_flags()
        defined = set(flags.FLAGS) - before
        try:
            if _HELP.intersection(words):
                print(self._help())
                return 0
            return self._status(self._parse([sys.argv[0], *words]))
        finally:
            for name in defined:
                delattr(flags.FLAGS, name)

    def run_as_script(self) -> NoReturn:
        """As `python -m experiments.NAME`, which also has absl's own flags, such as --helpxml."""
        self.define_flags()
        if _HELP.intersection(sys.argv[1:]):
            print(self._help())
            sys.exit(0)

        def main(argv: Sequence[str]) -> int:
            absl_logging.set_verbosity(absl_logging.WARNING)
            logging.getLogger(self.logger).setLevel(logging.INFO)
            return self._status(argv)

        try:
            app.run(main, flags_parser=self._parse)
        except StrataError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(_MISTAKE)

    def _status(self, argv: Sequence[str]) -> int:
        return _CHECK_FAILED if self.main(argv[1:]) is False else 0

    def _parse(self, argv: list[str]) -> list[str]:
        """absl's own parser would exit with 1, which here means that a check failed."""
        try:
            rest = flags.FLAGS([argv[0], *map(_as_absl_spells, expand_flagfiles(argv[1:]))])
        except flags.Error as error:
            raise StrataError(str(error)) from error
        if rest[1:] and not self.takes_arguments:
            raise StrataError(f"unexpected argument {rest[1]!r}")
        if missing := [flag_name(name) for name in self.required if not flags.FLAGS[name].value]:
            raise StrataError(f"give {' and '.join(missing)}")
        return rest

    def _help(self) -> str:
        def described(flag: flags.Flag[Any]) -> str:
            label = flag_name(flag.name).replace("--", "--[no]") if flag.boolean else f"{flag_name(flag.name)} X"
            default = f" Default: {flag.default_as_str.strip("'")}." if flag.default_as_str not in (None, "''") else ""
            return flags.text_wrap(flag.help + default, 120, " " * 30, f"  {label} ".ljust(30))

        rows = [*map(described, own_flags().values()), "  --flagfile X".ljust(30) + "A file of more flags, one a line."]
        return "\n".join([self.about or "", "Flags:", *rows])


def _as_absl_spells(word: str) -> str:
    """--max-new is --max_new, and --no-reuse is --noreuse."""
    word = re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word)
    return re.sub(r"^--no_", "--no", word)
