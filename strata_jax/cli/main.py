"""The entry point. It imports next to nothing, so that a signal in the first moments is handled like a later one."""

import contextlib
import errno
import os
import sys
from collections.abc import Sequence

from strata_jax.cli.signals import ending_well_on_signals

_INTERRUPTED = 130  # as a shell reports SIGINT
_FAILED = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    status = 0
    try:
        with ending_well_on_signals() if words[:1] == ["serve"] else contextlib.nullcontext():
            from strata_jax.cli import dispatch

            status = dispatch.run(words)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        print(f"strata-jax: cannot write {error.filename or 'the output'}: {error.strerror}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        return _FAILED
    return status
