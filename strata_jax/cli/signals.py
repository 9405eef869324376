"""SIGTERM and Ctrl-C in the time before a server runs; it then handles both itself."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

_SECONDS_TO_LEAVE_CALLBACK = 0.05


class _Stop(KeyboardInterrupt):
    """Python ends by SIGINT if a plain KeyboardInterrupt, even one that was caught, has passed through an `exec`."""


def _stop(*_: object) -> NoReturn:
    raise _Stop


@contextlib.contextmanager
def ending_well_on_signals() -> Iterator[None]:
    """Either signal leaves the block, without an error."""
    report = sys.unraisablehook

    def repeat_lost_signal(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a callback of the garbage collector, and JAX has one."""
        if lost.exc_type is _Stop:
            threading.Timer(_SECONDS_TO_LEAVE_CALLBACK, os.kill, [os.getpid(), signal.SIGTERM]).start()
        else:
            report(lost)

    with contextlib.ExitStack() as cleanup:
        sys.unraisablehook = repeat_lost_signal
        cleanup.callback(setattr, sys, "unraisablehook", report)
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            for each in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, each, signal.signal(each, _stop))
        with contextlib.suppress(KeyboardInterrupt):
            yield
