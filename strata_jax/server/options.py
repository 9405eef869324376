"""Where the server listens and what it accepts. The flags of `serve` are made from these."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import BeforeValidator

from strata_jax.option_checks import SIZE, SWITCH, TEXT, Check, Options, option, repeated, such_that, whole

DEFAULT_BATCH = 2  # so that an agent's request for a title, or a sub-agent, need not wait for its main conversation
RESERVED_VARIABLES = {"self", "messages", "tools", "most_tokens"}  # of a chat template

_WORD = such_that(lambda value: isinstance(value, str) and value.split() == [value], "text without spaces")


def _origin(value: Any) -> str:
    """As a browser sends it."""
    origin = str(value).strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s?#*,]+", origin):
        raise ValueError
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


_ORIGIN = Check("an origin without a path, such as https://chat.example.org, or *", str, BeforeValidator(_origin))


@dataclass(frozen=True)
class ServerOptions(Options):
    host: str = option("127.0.0.1", _WORD, "The address to listen on. Any but loopback needs an API key.")
    port: int = option(8080, whole(0, 65535), "The port; 0 takes a free one.")
    api_key: tuple[str, ...] = option(
        (), repeated(_WORD), "A key that clients may send; keys share nothing. Default: $STRATA_API_KEY."
    )
    allow_no_api_key: bool = option(False, SWITCH, "Serve other machines, and any host name, without an API key.")
    cors_origin: tuple[str, ...] = option((), repeated(_ORIGIN), "A site whose pages may use the server, or *.")
    model_name: str | None = option(None, TEXT, "The model's name in replies. Default: the one in its files.")
    max_body: int = option(64 << 20, SIZE, "The largest request body.")
    max_images: int = option(16, whole(1), "The most pictures that the model sees of a conversation; the oldest go.")
    max_queue: int = option(64, whole(0), "Requests that may wait for a slot.")
    shutdown_seconds: int = option(5, whole(0), "After SIGTERM or Ctrl-C, running requests have this long to end.")
