"""A runner's command line: its absl flags, its help and its exit status."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from absl import flags

from strata_jax import flag_parser
from strata_jax.errors import StrataError
from strata_jax.options import flag_name

_CHECK_FAILED, _MISTAKE = 1, 2


def own_flags() -> dict[str, flags.Flag[Any]]:
    """The running command's flags, without those that libraries define."""
    return {
        flag.name: flag
        for module, defined in flags.FLAGS.flags_by_module_dict().items()
        if module == sys.argv[0] or module.startswith("strata_jax.")
        for flag in defined
    }


def input_paths(*outputs: str) -> list[str]:
    """Whatever the running command's flags, other than those of its `outputs`, may name as a file."""
    values = [flag.value for name, flag in own_flags().items() if name not in outputs]
    words = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return [path for word in words if isinstance(word, str) for path in (word, word.partition("=")[2])]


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
            if any(word in flag_parser.HELP_FLAGS for word in words):
                print(self._help())
                return 0
            return _CHECK_FAILED if self.main(self._parse(words)) is False else 0
        finally:
            for name in defined:
                delattr(flags.FLAGS, name)

    def run_as_script(self) -> NoReturn:
        """As `python -m experiments.NAME`."""
        logging.basicConfig(format="%(message)s")
        logging.getLogger(self.logger).setLevel(logging.INFO)
        try:
            sys.exit(self.run(sys.argv[1:]))
        except StrataError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(_MISTAKE)

    def _parse(self, words: Sequence[str]) -> list[str]:
        arguments = flag_parser.parse(words, own_flags(), takes_arguments=self.takes_arguments)
        flags.FLAGS.mark_as_parsed()
        if missing := [flag_name(name) for name in self.required if not flags.FLAGS[name].value]:
            raise StrataError(f"give {' and '.join(missing)}")
        return arguments

    def _help(self) -> str:
        def described(flag: flags.Flag[Any]) -> str:
            label = flag_name(flag.name).replace("--", "--[no]") if flag.boolean else f"{flag_name(flag.name)} X"
            default = f" Default: {flag.default_as_str.strip("'")}." if flag.default_as_str not in (None, "''") else ""
            return flag_parser.help_row(label, flag.help + default)

        return "\n".join(
            [self.about or "", "Flags:", *map(described, own_flags().values()), "", flag_parser.FLAGFILE_HELP]
        )
