"""A request's body, read and parsed within limits."""

import json
from typing import Any, NoReturn

from fastapi import Request

from strata_jax.server.errors import ApiError

MAX_DEPTH = 100


async def read_body(request: Request, limit: int) -> bytearray:
    def check(size: int) -> None:
        if size > limit:
            raise ApiError(413, f"the request body is larger than {limit} bytes, the server's --max-body")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check(len(body))
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def parse_body(body: bytearray) -> dict[str, Any]:
    too_deep = ApiError(400, f"the request body is nested more than {MAX_DEPTH} levels deep")
    try:
        parsed = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ApiError(400, "the request body must be a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return parsed
