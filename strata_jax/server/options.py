"""Where the server listens and what it accepts. The flags of `serve` are made from these."""

import re
from dataclasses import dataclass
from typing import Any

from strata_jax.options import Check, _Checked, _option, _size, _such_that, _switch, _whole

DEFAULT_BATCH = 2  # so that an agent's request for a title, or a sub-agent, need not wait for its main conversation
RESERVED_VARIABLES = {"self", "messages", "tools", "most_tokens"}  # of a chat template

_word = _such_that(lambda value: isinstance(value, str) and value.split() == [value], "text without spaces")


def _origin(value: Any) -> str:
    """As a browser sends it."""
    origin = str(value).strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s?#*,]+", origin):
        raise ValueError("an origin without a path, such as https://chat.example.org, or *")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _one_or_more(check: Check) -> Check:
    return lambda value: tuple(map(check, value if isinstance(value, list | tuple) else [value]))


@dataclass(frozen=True)
class ServerOptions(_Checked):
    host: str = _option("127.0.0.1", _word, "The address to listen on. Any but loopback needs an API key.")
    port: int = _option(8080, _whole(0, 65535), "The port; 0 takes a free one.")
    api_key: tuple[str, ...] = _option(
        (), _one_or_more(_word), "A key that clients may send; keys share nothing. Default: $STRATA_API_KEY."
    )
    allow_no_api_key: bool = _option(False, _switch, "Serve other machines, and any host name, without an API key.")
    cors_origin: tuple[str, ...] = _option((), _one_or_more(_origin), "A site whose pages may use the server, or *.")
    model_name: str | None = _option(None, str, "The model's name in replies. Default: the one in its files.")
    max_body: int = _option(64 << 20, _size, "The largest request body.")
    max_images: int = _option(16, _whole(1), "The most pictures that the model sees of a conversation; the oldest go.")
    max_queue: int = _option(64, _whole(0), "Requests that may wait for a slot.")
    shutdown_seconds: int = _option(5, _whole(0), "After SIGTERM or Ctrl-C, running requests have this long to end.")
