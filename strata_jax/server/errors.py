"""Errors in OpenAI's shape and in Anthropic's."""

import logging
from typing import Any

from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    501: {"X-Should-Retry": "false"},  # the official clients retry any 5xx
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status, {})

    @classmethod
    def of(cls, error: BaseException, *, mistake: int = 400) -> "ApiError":
        """`mistake` is the status for a StrataError: the client's fault, unless the engine had accepted the request."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, StrataError):
            return cls(mistake, str(error))
        logger.error("a request failed", exc_info=error)
        return cls(500, f"the server failed with {type(error).__name__}; its log has the details")

    def as_json(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def as_anthropic_json(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class ContextExceeded(ApiError):
    """In each protocol's own words, as by those a client knows that it should compact its history."""

    def __init__(self, tokens: int, context: int) -> None:
        limit = f"This model's maximum context length is {context} tokens."
        message = f"{limit} However, your request has {tokens} tokens, which exceeds the context window."
        super().__init__(400, message, code="context_length_exceeded")
        self._anthropic_message = f"prompt is too long: {tokens} tokens > {context} maximum"

    def as_anthropic_json(self) -> dict[str, Any]:
        return ApiError(self.status, self._anthropic_message).as_anthropic_json()
