"""Who may use the server: where it listens, and which requests it lets in."""

import hashlib
import ipaddress
import re
import secrets
import socket
from collections.abc import Mapping

from strata_jax.errors import StrataError
from strata_jax.server.errors import ApiError
from strata_jax.server.options import ServerOptions

STALL_SECONDS = 60  # for which a client may send nothing of its body, or read nothing of what waits for it

_WEB_PAGE = re.compile(r"null|https?://.*")
_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_LOOPBACK_NAME = re.compile(r"([\w-]+\.)*localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::1\]")


def check_exposure(address: str, options: ServerOptions) -> None:
    if options.api_key or options.allow_no_api_key:
        return
    if not ipaddress.ip_address(address).is_loopback:
        raise StrataError(f"--host {options.host} lets other machines in: give --api-key, or --allow-no-api-key")
    if "*" in options.cors_origin:
        raise StrataError("--cors-origin * lets every site's pages in: give --api-key, or --allow-no-api-key")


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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def check_request(headers: Mapping[str, str], options: ServerOptions) -> str:
    """Returns whose request it is: a digest of its key, or nothing if the server has none."""
    if options.api_key:
        return hashlib.sha256(_valid_key(headers, options)).hexdigest()
    host = headers.get("host", "localhost").lower()
    # By DNS rebinding a site's pages can reach loopback as their own origin, but only under the site's name.
    name = re.sub(r":\d*$", "", host)
    if not (options.allow_no_api_key or name == options.host.lower() or _LOOPBACK_NAME.fullmatch(name)):
        raise ApiError(403, "a host name other than loopback's needs --api-key or --allow-no-api-key on the server")
    origin = headers.get("origin", "")  # a browser lets any site post to loopback, but says which site it was
    is_invited = origin == f"http://{host}" or origin in options.cors_origin or "*" in options.cors_origin
    if _WEB_PAGE.fullmatch(origin) and not (is_invited or _LOCAL_PAGE.fullmatch(origin)):
        raise ApiError(403, "pages from other sites are served only with an API key, or by --cors-origin")
    return ""


def _valid_key(headers: Mapping[str, str], options: ServerOptions) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    for offered in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        key = offered.strip().encode("latin-1")
        if any(secrets.compare_digest(key, each.encode()) for each in options.api_key):
            return key
    raise ApiError(401, "send the server's API key as a bearer token or as x-api-key", code="invalid_api_key")
