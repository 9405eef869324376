"""The routes."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Annotated

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from strata_jax.server import access, anthropic, page, tokens
from strata_jax.server.body import parse_body, read_body
from strata_jax.server.chat import ChatReply
from strata_jax.server.completions import CompletionReply
from strata_jax.server.errors import ApiError
from strata_jax.server.exchange import Computation, Exchange, error_response, json_response
from strata_jax.server.metrics import Metrics
from strata_jax.server.options import ServerOptions
from strata_jax.server.properties import properties
from strata_jax.server.replies import Json, Reply, Served
from strata_jax.server.request_log import RequestLog
from strata_jax.server.response_store import ResponseStore
from strata_jax.server.responses import ResponsesReply
from strata_jax.server.tickets import TicketOffice

_LACKING = {  # what other servers have, by path
    "embeddings": ["/v1/embeddings", "/embeddings", "/embedding", "/v2/embed", "/pooling"],
    "reranking": ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking", "/score", "/v1/score"],
    "audio": ["/v1/audio/{_:path}", "/v1/realtime{_:path}"],
    "image generation": ["/v1/images/{_:path}"],
    "moderation": ["/v1/moderations"],
    "files": ["/v1/files{_:path}", "/v1/uploads{_:path}", "/v1/vector_stores{_:path}"],
    "batches": ["/v1/batches{_:path}", "/v1/messages/batches{_:path}"],
    "stored conversations; use previous_response_id": ["/v1/conversations{_:path}"],
    "such operation on responses": ["/v1/responses/compact", "/v1/responses/input_tokens", "/v1/responses/{_}/{__}"],
    "native endpoints of llama.cpp's for text; use /v1/completions": ["/completion", "/completions", "/infill"],
    "control of slots or adapters": ["/slots{_:path}", "/lora-adapters"],
}


def allow_origins(app: FastAPI, options: ServerOptions) -> None:
    if options.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.cors_origin,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )


def make_app(served: Served, office: TicketOffice, metrics: Metrics, options: ServerOptions) -> FastAPI:
    async def admit(request: Request) -> Served:
        return dataclasses.replace(served, owner=access.check_request(request.headers, options))

    admitted = Depends(admit)
    app, guarded, store = FastAPI(openapi_url=None), APIRouter(dependencies=[admitted]), ResponseStore()
    generating: dict[str, Callable[[Json, Served], Reply]] = {
        "/v1/chat/completions": ChatReply,
        "/v1/completions": CompletionReply,
        "/v1/responses": functools.partial(ResponsesReply, store=store),
        "/v1/messages": anthropic.MessagesReply,
    }
    model = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "strata-jax",
        "max_model_len": served.engine.plan.max_context,
        "architecture": {"input_modalities": ["text", "image"] if served.sees else ["text"]},
    }

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return error_response(ApiError(error.status_code, message), request.scope)

    def generating_route(path: str, prepare: Callable[[Json, Served], Reply]) -> None:
        @guarded.post(path)
        async def answer(request: Request, served: Annotated[Served, admitted]) -> Response:
            body = await read_body(request, options.max_body)
            return Exchange(office, lambda: prepare(parse_body(body), served))

    def tokenizing_route(path: str, compute: Callable[[Json, Served], Json]) -> None:
        @guarded.post(path)
        async def answer(request: Request, served: Annotated[Served, admitted]) -> Response:
            body = await read_body(request, options.max_body)
            return Computation(lambda: compute(parse_body(body), served))

    def lacking_route(path: str, what: str) -> None:
        @guarded.api_route(path, methods=["GET", "POST", "DELETE"])
        async def answer() -> Response:
            raise ApiError(501, f"this server has no {what}", code="not_implemented")

    for path, prepare in generating.items():
        generating_route(path, prepare)
    tokenizing_route("/v1/messages/count_tokens", anthropic.count_tokens)
    tokenizing_route("/tokenize", tokens.tokenize)
    tokenizing_route("/detokenize", tokens.detokenize)
    for what, paths in _LACKING.items():
        for path in paths:
            lacking_route(path, what)

    @guarded.get("/v1/responses/{id}")
    async def retrieve_response(id: str, request: Request, served: Annotated[Served, admitted]) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise ApiError(400, "a stored response cannot be streamed again", param="stream")
        return Computation(lambda: store.response(served.owner, id))

    @guarded.delete("/v1/responses/{id}")
    async def delete_response(id: str, served: Annotated[Served, admitted]) -> Response:
        return Computation(lambda: store.delete(served.owner, id))

    @app.get("/")
    async def show_page() -> Response:
        return page.response()

    @guarded.get("/stats")
    async def report_stats() -> Response:
        return json_response(page.stats(served))

    @guarded.get("/props")
    async def report_properties() -> Response:
        return json_response(properties(served))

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

    def count(path: str, status: int) -> None:
        if path in generating:
            metrics.requests.labels(status).inc()

    app.mount("/page", page.Assets())
    app.include_router(guarded)
    allow_origins(app, options)
    app.add_middleware(RequestLog, on_end=count)
    return app
