"""A request's body, read and parsed within limits."""

import asyncio
import json
import math
from typing import Any, NoReturn

from fastapi import Request
from starlette.requests import ClientDisconnect

from strata_jax.server.access import STALL_SECONDS
from strata_jax.server.errors import CLIENT_LEFT, ApiError

MAX_DEPTH = 100
_PROGRESS_BYTES = 1 << 16  # less than this counts as a stall, or a trickle could hold its memory for ever


async def read_body(request: Request, limit: int) -> bytearray:
    def check(size: int) -> None:
        if size > limit:
            raise ApiError(413, f"the request body is larger than {limit} bytes, the server's --max-body")

    check(int(request.headers.get("content-length", 0)))
    body, timed_from = bytearray(), 0
    try:
        async with asyncio.timeout(STALL_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                check(len(body))
                if len(body) >= timed_from + _PROGRESS_BYTES:
                    timeout.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                    timed_from = len(body)
        return body
    except TimeoutError:
        refusal = ApiError(408, f"the request body stalled for {STALL_SECONDS:g} seconds")
    except ClientDisconnect:
        refusal = ApiError(CLIENT_LEFT, "the body was cut off")
    body.clear()  # now, as a traceback keeps this frame until the collector runs
    raise refusal


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is too large a number")
    return number


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def parse_body(body: bytearray) -> dict[str, Any]:
    too_deep = ApiError(400, f"the request body is nested more than {MAX_DEPTH} levels deep")
    try:
        parsed = json.loads(body, parse_float=_finite, parse_constant=_refuse_constant)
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
