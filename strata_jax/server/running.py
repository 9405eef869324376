"""Puts the server together, runs it, and ends it cleanly."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from strata_jax import Engine
from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions
from strata_jax.server.access import url_of
from strata_jax.server.app import make_app
from strata_jax.server.errors import ApiError
from strata_jax.server.memory import limit_spare_memory
from strata_jax.server.metrics import Metrics
from strata_jax.server.options import ServerOptions
from strata_jax.server.pictures import Gallery
from strata_jax.server.replies import Served
from strata_jax.server.tickets import TicketOffice

logger = logging.getLogger(__name__)

_SECONDS_TO_SAY_SO = 2  # for cancelled requests to send their error
_IDLE_CONNECTION_SECONDS = 75  # longer than clients keep an idle connection, so that they close it and not we
_SPARE_THREADS = 16  # for the requests that take no place in the queue


def _sampling(engine: Engine, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's choices, else the publisher's, else OpenAI's."""
    published: dict[str, Any] = dict(engine.recommended_sampling)
    if "top_k" in published:
        published["top_k"] = max(0, int(published["top_k"]))
    sampling = {"temperature": 1.0, **published, **chosen}
    GenerateOptions.of(**sampling)
    return sampling


class _Connection(H11Protocol):
    """uvicorn waits for ever for a request's headers, and for the rest of a body that was refused."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _watch(self) -> None:
        def check(last_request: object, was_answering: bool) -> None:
            if self.cycle is last_request and not was_answering:
                self.transport.close()
            else:
                self._watch()

        self._watchdog = self.loop.call_later(_IDLE_CONNECTION_SECONDS, check, self.cycle, self._is_answering())


class Server(uvicorn.Server):
    """`serve_on` returns after SIGTERM or Ctrl-C, or from another thread, after `should_exit` is set.

    It raises once the engine can run nothing more, so that a supervisor starts the server again.
    """

    def __init__(
        self, engine: Engine, options: ServerOptions, sampling: Mapping[str, Any], variables: Mapping[str, Any]
    ) -> None:
        self._engine, slots = engine, engine.stats().slots
        name, capacity = options.model_name or engine.name, slots + options.max_queue
        served = Served(
            engine, name, _sampling(engine, sampling), dict(variables), capacity, Gallery(options.max_images)
        )
        metrics = Metrics(engine)
        self._office, self._grace = TicketOffice(engine, capacity, metrics.record), options.shutdown_seconds
        config = uvicorn.Config(
            make_app(served, self._office, metrics, options),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            http=_Connection,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=self._grace + _SECONDS_TO_SAY_SO,
        )
        super().__init__(config)

    def serve_on(self, listener: socket.socket) -> None:
        self.run([listener])
        if failure := self._engine.stats().failure:
            raise StrataError(f"the engine has stopped: {failure}")

    async def on_tick(self, counter: int) -> bool:
        """uvicorn's hook, ten times a second."""
        has_failed = counter % 10 == 0 and self._engine.stats().failure is not None
        return await super().on_tick(counter) or has_failed

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        limit_spare_memory()
        # One for each request, so that none waits for another's long text. They start as they are needed.
        threads = ThreadPoolExecutor(self._office.capacity + _SPARE_THREADS, "strata-jax request")
        asyncio.get_running_loop().set_default_executor(threads)
        await super().startup(sockets)
        for listener in sockets or ():
            logger.warning("listening on %s", url_of(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("shutting down; %d requests have %d s to end", len(self._office.tickets), self._grace)
        error = ApiError(503, "the server is shutting down")
        asyncio.get_running_loop().call_later(self._grace, self._office.end_all, error)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn raises a signal again once it has stopped, which would kill us before the engine is closed."""
        handlers = {}
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            handlers = {each: signal.signal(each, self.handle_exit) for each in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for each, handler in handlers.items():
                signal.signal(each, handler)
