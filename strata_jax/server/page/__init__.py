"""The page at /, and the figures that it shows."""

import base64
import dataclasses
import functools
import hashlib
import importlib.resources

from fastapi import Response

from strata_jax.server.replies import Json, Served


def _source_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@functools.cache
def _page() -> tuple[str, str]:
    """One document, and a policy under which it runs only its own script and reaches only this server."""
    folder = importlib.resources.files(__name__)
    html, style, script = (folder.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = [
        "default-src 'none'",
        f"script-src {_source_hash(script)}",
        f"style-src {_source_hash(style)}",
        "connect-src 'self'",
        "img-src data:",
        "frame-ancestors 'none'",
    ]
    return html, "; ".join(policy)


def response() -> Response:
    html, policy = _page()
    return Response(html, media_type="text/html", headers={"Content-Security-Policy": policy})


def stats(served: Served) -> Json:
    plan = served.engine.plan
    return {
        "model": served.name,
        "max_context": plan.max_context,
        **dataclasses.asdict(served.engine.stats()),
        "memory_plan": [use._asdict() for use in plan.uses],
    }
