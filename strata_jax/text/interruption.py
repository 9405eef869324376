"""Lets long work on text, which runs on a thread, stop once nobody waits for its result."""

import contextvars
import threading

from strata_jax.errors import StrataError

abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("abandoned", default=None)


class Abandoned(StrataError):
    """Nobody is left to see this."""


def stop_if_abandoned() -> None:
    event = abandoned.get()
    if event is not None and event.is_set():
        raise Abandoned("the request was abandoned")
