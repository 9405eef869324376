"""One line of log for each request, with no text of the client's or the model's."""

import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strata_jax.server.errors import CLIENT_LEFT, ApiError
from strata_jax.server.meter import Meter

logger = logging.getLogger(__name__)

_POLLED = {"/health", "/metrics", "/stats"}
_KEY = "strata_jax.outcome"
_BEFORE_ANY_QUOTATION = re.compile(r"""(?:[^:'"]|(?<=\w)'s\b)*""")


@dataclass
class Outcome:
    status: int | None = None  # None is the response's own; a stream can fail after its 200
    error: ApiError | None = None
    meter: Meter | None = None


def outcome_of(scope: Scope) -> Outcome:
    return scope.setdefault(_KEY, Outcome())


def _printable(text: str) -> str:
    return ascii(text[:200])[1:-1][:200]


def _cause(error: ApiError) -> str:
    """A message quotes the request only after a colon or in quotes."""
    match = _BEFORE_ANY_QUOTATION.match(str(error)[:200])
    return _printable(match[0].strip()) if match else ""


class RequestLog:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, on_end: Callable[[str, int], None]) -> None:
        self._app, self._on_end = app, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome, began, sent_status = outcome_of(scope), time.perf_counter(), CLIENT_LEFT

        async def watch(message: Message) -> None:
            nonlocal sent_status
            sent_status = message.get("status", sent_status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            outcome.status = 500
            raise
        finally:
            path, status = scope["path"], outcome.status or sent_status
            self._on_end(path, status)
            parts = [
                f"{scope['method']:.20} {_printable(path)} {status} in {time.perf_counter() - began:.2f} s",
                outcome.meter.summary() if outcome.meter else "",
                _cause(outcome.error) if outcome.error else "",
            ]
            is_routine = path in _POLLED or path.startswith("/page/")
            level = logging.WARNING if outcome.error else logging.DEBUG if is_routine else logging.INFO
            logger.log(level, "%s", "; ".join(filter(None, parts)))
