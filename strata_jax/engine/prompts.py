"""From whatever a caller gives as a prompt to checked token ids and pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from strata_jax.engine.request import checked_ids
from strata_jax.errors import StrataError
from strata_jax.text import ChatTemplate, Prompt, Tokenizer
from strata_jax.text.pictures import PictureError

type Messages = Sequence[Mapping[str, Any]]
type AnyPrompt = str | Sequence[int] | Messages | np.ndarray | jax.Array | Prompt


def encode_prompt(
    prompt: AnyPrompt,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    vocab: int,
    max_context: int,
    /,
    *,
    tools: Messages | None = None,
    **template_variables: Any,
) -> Prompt:
    """It needs only the model's headers."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        prompt = template.prompt(prompt, tools=tools, **template_variables)
    elif tools or template_variables:
        raise StrataError("tools and template variables need a list of chat messages")
    elif isinstance(prompt, str):
        prompt = tokenizer.encode(prompt)
    given, pictures = (prompt.ids, prompt.pictures) if isinstance(prompt, Prompt) else (prompt, ())
    ids = checked_ids(given, vocab, "the prompt")
    if not ids:
        raise StrataError("the prompt is empty")
    if len(ids) > max_context:
        remedy = "raise --max-context" + (", or lower --image-max-tokens" if pictures else "")
        raise StrataError(f"the prompt has {len(ids)} tokens, past the context of {max_context}; {remedy}")
    for placed in pictures:  # a `Prompt` that the caller has made may not suit this model
        template.picture(placed.picture)
        if placed.end == len(ids):
            raise PictureError("a prompt cannot end inside a picture; add the token that closes it")
    return Prompt(ids, tuple(pictures))
