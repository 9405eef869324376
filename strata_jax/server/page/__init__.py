"""The page at /, and the figures that it shows."""

import dataclasses
from pathlib import Path
from typing import Any

from fastapi import Response
from fastapi.staticfiles import StaticFiles

from strata_jax.server.replies import Json, Served

_FOLDER = Path(__file__).parent
# Whatever a reply holds, the page runs only its own files and reaches only this server.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_CHECK_FOR_CHANGES = {"Cache-Control": "no-cache"}  # or after an upgrade a browser would mix old modules with new


def response() -> Response:
    headers = _CHECK_FOR_CHANGES | {"Content-Security-Policy": "; ".join(_POLICY)}
    return Response((_FOLDER / "page.html").read_bytes(), media_type="text/html", headers=headers)


class Assets(StaticFiles):
    """The page's modules and styles."""

    def __init__(self) -> None:
        super().__init__(directory=_FOLDER / "static", follow_symlink=True)  # some installers link a package's files

    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        answer = super().file_response(*arguments, **keywords)
        answer.headers.update(_CHECK_FOR_CHANGES)
        return answer


def stats(served: Served) -> Json:
    plan = served.engine.plan
    return {
        "model": served.name,
        "max_context": plan.max_context,
        "sees": served.sees,
        **dataclasses.asdict(served.engine.stats()),
        "memory_plan": [use._asdict() for use in plan.uses],
    }
