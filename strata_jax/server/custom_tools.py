"""OpenAI's free-form tools. Templates know only functions, so the model sees one with a single string."""

import json
from typing import Literal

from strata_jax.server.errors import ApiError
from strata_jax.server.history import function_tool
from strata_jax.server.replies import Json
from strata_jax.server.requests import StrictObject
from strata_jax.text.schemas import LARK

_KEY = "input"


class Syntax(StrictObject):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InputFormat(Syntax):
    type: Literal["text", "grammar"]
    grammar: Syntax | None = None  # where chat completions have those two fields


class CustomTool(StrictObject):
    WITHOUT_EFFECT = frozenset({"defer_loading"})

    name: str
    description: str = ""
    format: InputFormat = InputFormat(type="text")

    def as_function(self, name: str, description: str) -> Json:
        text: Json = {"type": "string"}
        if constrained := self.format.type == "grammar":
            grammar = self.format.grammar or self.format
            if grammar.syntax is None or grammar.definition is None:
                raise ApiError(400, "a custom tool's grammar needs a syntax and a definition", param="tools")
            text |= {LARK: grammar.definition} if grammar.syntax == "lark" else {"pattern": f"^({grammar.definition})$"}
        parameters = {"type": "object", "properties": {_KEY: text}, "required": [_KEY]}
        return function_tool(name, description, parameters, strict=constrained)


def as_arguments(text: str) -> Json:
    return {_KEY: text}


def input_of(arguments: str) -> str:
    """From the JSON of a whole call. If the model gave more than one string, the tool gets to see all of it."""
    values = list(json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments if values else ""
