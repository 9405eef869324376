"""`strata-jax generate`: one reply."""

import contextlib
import json
import sys
from typing import Any

from strata_jax.cli import session
from strata_jax.cli.flags import Given
from strata_jax.errors import StrataError
from strata_jax.options import flag_name
from strata_jax.text import parse_ids, read_prompt_file

_SOURCES = ("prompt", "prompt_file", "prompt_ids", "prompt_ids_file")


def _prompt(given: Given) -> str | list[int] | list[dict[str, Any]]:
    sources = [name for name in _SOURCES if name in given]
    if len(sources) != 1:
        raise StrataError(f"generate needs exactly one of {', '.join(map(flag_name, _SOURCES))}")
    [source] = sources
    text = read_prompt_file(given[source]) if source.endswith("_file") else given[source]
    if not text:
        raise StrataError(f"the prompt in {flag_name(source)} is empty")
    if "_ids" not in source and not given.get("raw"):
        return [*session.opening_messages(given), session.user_message(text, given.get("image", ()))]
    if given.keys() & {"system", "thinking", "image"}:
        needing = "--image, --system and --thinking"
        raise StrataError(f"{needing} need the chat template, which --raw and token ids go without")
    return parse_ids(text) if "_ids" in source else text


def _schema(value: str) -> Any:
    try:
        return json.loads(value if value.lstrip().startswith("{") else read_prompt_file(value))
    except (ValueError, RecursionError, StrataError) as error:
        raise StrataError(f"--json-schema must be JSON, or a file of it: {error}") from error


def run(given: Given) -> None:
    prompt, as_json = _prompt(given), given.get("json")
    schema = {"json_schema": _schema(given["json_schema"])} if "json_schema" in given else {}
    options = session.reply_options(given | schema)
    for name in ("logprobs", "record"):
        if options.get(name) and not as_json:
            raise StrataError(f"{flag_name(name)} is reported only with --json")
    encoded = session.encoded(prompt, given)
    with session.loaded(given) as engine:
        with engine.profile(given["profile"]) if "profile" in given else contextlib.nullcontext():
            stream = engine.stream(encoded, **options)
            for piece in stream:
                if not as_json:
                    print(piece, end="", flush=True)
        result = stream.result
        print(json.dumps(result.as_json()) if as_json else "", flush=True)
        drafting = f"; {result.draft_seconds * 1e3:.0f} ms drafting" if options.get("time_drafts") else ""
        print(result.summary() + drafting, file=sys.stderr)
