"""The routes."""

import time
from collections.abc import Callable

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from strata_jax.server import access, chat, completions
from strata_jax.server.body import parse_body, read_body
from strata_jax.server.errors import ApiError
from strata_jax.server.exchange import CLIENT_LEFT, Exchange, error_response, json_response
from strata_jax.server.metrics import Metrics
from strata_jax.server.options import ServerOptions
from strata_jax.server.replies import Json, Reply, Served
from strata_jax.server.tickets import TicketOffice


def make_app(served: Served, office: TicketOffice, metrics: Metrics, options: ServerOptions) -> FastAPI:
    async def check_access(request: Request) -> None:
        access.check_request(request.headers, options.api_key)

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(check_access)])
    model = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "strata-jax",
        "max_model_len": served.engine.plan.max_context,
    }

    def count(status: int) -> None:
        metrics.requests.labels(status).inc()

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        count(error.status)
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.200}"))

    async def answer(request: Request, prepare: Callable[[Json, Served], Reply]) -> Response:
        try:
            body = await read_body(request, options.max_body)
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "the body was cut off") from None
        return Exchange(office, lambda: prepare(parse_body(body), served), count)

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, chat.prepare)

    @guarded.post("/v1/completions")
    async def text_completions(request: Request) -> Response:
        return await answer(request, completions.prepare)

    @guarded.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @guarded.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name != served.name:
            raise ApiError(404, f"this server's one model is {served.name}", param="model", code="model_not_found")
        return json_response(model)

    @guarded.get("/metrics")
    async def report_metrics() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/health")
    async def health() -> Response:
        if served.engine.stats().failure:
            return json_response({"status": "engine stopped"}, 503)
        return json_response({"status": "ok"})

    app.include_router(guarded)
    return app
