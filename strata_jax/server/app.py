"""The routes."""

import asyncio
import functools
import time
from collections.abc import Callable

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from strata_jax.server import access, anthropic, page, tokens
from strata_jax.server.body import parse_body, read_body
from strata_jax.server.chat import ChatReply
from strata_jax.server.completions import CompletionReply
from strata_jax.server.errors import ApiError
from strata_jax.server.exchange import CLIENT_LEFT, Exchange, error_response, json_response
from strata_jax.server.metrics import Metrics
from strata_jax.server.options import ServerOptions
from strata_jax.server.replies import Json, Reply, Served
from strata_jax.server.response_store import ResponseStore
from strata_jax.server.responses import ResponsesReply
from strata_jax.server.tickets import TicketOffice


def make_app(served: Served, office: TicketOffice, metrics: Metrics, options: ServerOptions) -> FastAPI:
    async def check_access(request: Request) -> None:
        access.check_request(request.headers, options)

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
    async def refuse(request: Request, error: ApiError) -> Response:
        count(error.status)
        return error_response(error, request.url.path)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path:.200}"
        return error_response(ApiError(error.status_code, message), request.url.path)

    async def body_of(request: Request) -> bytearray:
        try:
            return await read_body(request, options.max_body)
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "the body was cut off") from None

    def generating_route(path: str, prepare: Callable[[Json, Served], Reply]) -> None:
        @guarded.post(path)
        async def answer(request: Request) -> Response:
            body = await body_of(request)
            return Exchange(office, lambda: prepare(parse_body(body), served), count)

    def tokenizing_route(path: str, compute: Callable[[Json, Served], Json]) -> None:
        @guarded.post(path)
        async def answer(request: Request) -> Response:
            body = await body_of(request)
            try:
                return await asyncio.to_thread(lambda: json_response(compute(parse_body(body), served)))
            except Exception as error:
                raise ApiError.of(error) from None

    generating_route("/v1/chat/completions", ChatReply)
    generating_route("/v1/completions", CompletionReply)
    generating_route("/v1/responses", functools.partial(ResponsesReply, store=ResponseStore()))
    generating_route("/v1/messages", anthropic.MessagesReply)
    tokenizing_route("/v1/messages/count_tokens", anthropic.count_tokens)
    tokenizing_route("/tokenize", tokens.tokenize)
    tokenizing_route("/detokenize", tokens.detokenize)

    @app.get("/")
    async def show_page() -> Response:
        return page.response()

    @guarded.get("/stats")
    async def report_stats() -> Response:
        return json_response(page.stats(served))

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
