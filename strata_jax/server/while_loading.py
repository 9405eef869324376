"""What answers on the port while the model loads: the page, and otherwise 503 with the progress."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from strata_jax import progress
from strata_jax.server import page
from strata_jax.server.app import allow_origins
from strata_jax.server.errors import ApiError
from strata_jax.server.exchange import json_response, shaped_error
from strata_jax.server.options import ServerOptions
from strata_jax.server.replies import Json

# The connection is closed, as the server that follows cannot take it over.
_HEADERS = {"Retry-After": "5", "Connection": "close"}
_METHODS = ["GET", "HEAD", "POST", "DELETE"]
_SECONDS_TO_END = 1


@dataclass
class Loading:
    stage: str = "loading"
    began: float = field(default_factory=time.monotonic)

    def as_json(self) -> Json:
        reading = progress.current()
        return {
            "status": "loading",
            "stage": reading.name if reading else self.stage,
            "progress": reading.read_bytes / max(reading.total_bytes, 1) if reading else None,
            "seconds": round(time.monotonic() - self.began),
        }

    def as_error(self) -> ApiError:
        state = self.as_json()
        share = "" if state["progress"] is None else f", {state['progress']:.0%}"
        return ApiError(503, f"the model is not ready yet ({state['stage']}{share})", code="model_loading")


def _make_app(loading: Loading, options: ServerOptions) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.mount("/page", page.Assets())

    @app.get("/")
    async def show_page() -> Response:
        return page.response()

    @app.get("/health")
    async def health() -> Response:
        return json_response(loading.as_json(), 503, _HEADERS)

    @app.api_route("/{_:path}", methods=_METHODS)
    async def refuse(request: Request) -> Response:
        with contextlib.suppress(ClientDisconnect):
            async for _ in request.stream():  # or closing would reset a client that is still sending
                pass
        return json_response(shaped_error(loading.as_error(), request.scope["path"]), 503, _HEADERS)

    allow_origins(app, options)
    return app


@contextlib.contextmanager
def answering(listener: socket.socket, options: ServerOptions) -> Iterator[Loading]:
    """On a thread. The listener stays open afterwards, so a connection waits for the next server and is not refused."""
    loading = Loading()
    config = uvicorn.Config(
        _make_app(loading, options),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_SECONDS_TO_END,
    )
    server = uvicorn.Server(config)
    with listener.dup() as borrowed:
        thread = threading.Thread(target=server.run, args=[[borrowed]], name="strata-jax loading", daemon=True)
        thread.start()
        try:
            yield loading
        finally:
            server.should_exit = True
            thread.join()
