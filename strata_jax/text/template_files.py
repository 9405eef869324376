"""A chat template from a file: Jinja, or one of the JSON files in which transformers keeps it."""

import json
import os
import re
from typing import Any, NamedTuple

from strata_jax.errors import StrataError
from strata_jax.files import read_text
from strata_jax.text.sandbox import Template

_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*\{\s*")')  # Jinja's braces are followed by {, % or #


class TemplateSources(NamedTuple):
    default: str
    for_tools: str | None = None


def read_template_file(path: str | os.PathLike[str]) -> TemplateSources:
    text = read_text(path, "chat template")
    is_json = os.fspath(path).lower().endswith(".json") or _LOOKS_LIKE_JSON.match(text)
    sources = _from_json(text, path) if is_json else TemplateSources(text)
    for source in sources:
        if source is None:
            continue
        if not source.strip():
            raise StrataError(f"{path} is empty")
        Template(source)
        if "messages" not in source:
            raise StrataError(f"{path} is no chat template: it never reads the variable messages")
    return sources


def _from_json(text: str, path: str | os.PathLike[str]) -> TemplateSources:
    try:
        held: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path} looks like JSON, but is not valid: {error}") from error
    if isinstance(held, dict):
        held = held.get("chat_template")
    if isinstance(held, list):
        held = {str(each.get("name")): each.get("template") for each in held if isinstance(each, dict)}
    named = held if isinstance(held, dict) else {"default": held}
    if not isinstance(named.get("default"), str) or not isinstance(named.get("tool_use"), str | None):
        raise StrataError(f"{path} holds no chat_template; newer models keep theirs in chat_template.jinja")
    return TemplateSources(named["default"], named.get("tool_use"))
