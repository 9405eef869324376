"""Who may use the server: where it listens, and which requests it lets in."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Mapping

from strata_jax.errors import StrataError
from strata_jax.server.errors import ApiError
from strata_jax.server.options import ServerOptions

STALL_SECONDS = 60  # for which a client may read nothing of what waits for it

_WEB_PAGE = re.compile(r"null|https?://.*")
_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


def check_exposure(address: str, options: ServerOptions) -> None:
    if not (ipaddress.ip_address(address).is_loopback or options.api_key or options.allow_no_api_key):
        raise StrataError(f"--host {options.host} lets other machines in: give --api-key, or --allow-no-api-key")


def listen(options: ServerOptions) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        check_exposure(str(address[0]), options)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise StrataError(f"cannot listen on --host {options.host} --port {options.port}: {error}") from error
    # Connections inherit this. Without it each small write of a stream waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Closing a connection waits until all is sent, so only the kernel can drop one whose client never reads.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    return listener


def check_request(headers: Mapping[str, str], options: ServerOptions) -> None:
    if options.api_key is not None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        key = options.api_key.encode()
        if not any(secrets.compare_digest(each.strip().encode("latin-1"), key) for each in offered):
            raise ApiError(401, "send the server's API key as a bearer token or as x-api-key", code="invalid_api_key")
        return
    origin = headers.get("origin", "")  # a browser lets any site post to loopback, but says which site it was
    if options.allow_no_api_key and origin == f"http://{headers.get('host')}":  # our own page, from another machine
        return
    if _WEB_PAGE.fullmatch(origin) and not _LOCAL_PAGE.fullmatch(origin):
        raise ApiError(403, "pages from other sites are served only if the server has an API key")
