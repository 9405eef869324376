"""Where the server listens and what it accepts. The flags of `serve` are made from these."""

from dataclasses import dataclass

from strata_jax.options import _Checked, _option, _size, _such_that, _switch, _whole

RESERVED_VARIABLES = {"self", "messages", "tools"}  # of a chat template

_word = _such_that(lambda value: isinstance(value, str) and value.split() == [value], "text without spaces")


@dataclass(frozen=True)
class ServerOptions(_Checked):
    host: str = _option("127.0.0.1", _word, "The address to listen on. Any but loopback needs an API key.")
    port: int = _option(8080, _whole(0, 65535), "The port; 0 takes a free one.")
    api_key: str | None = _option(None, _word, "The key that clients must send. Default: $STRATA_API_KEY.")
    allow_no_api_key: bool = _option(False, _switch, "Serve other machines without an API key.")
    model_name: str | None = _option(None, str, "The model's name in replies. Default: the one in its files.")
    max_body: int = _option(16 << 20, _size, "The largest request body.")
    max_queue: int = _option(64, _whole(0), "Requests that may wait for a slot.")
    shutdown_seconds: int = _option(5, _whole(0), "After SIGTERM or Ctrl-C, running requests have this long to end.")
