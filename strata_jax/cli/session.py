"""What the commands that run a model share. Whatever can be refused is refused before loading, which takes minutes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from strata_jax.cli.flags import Given, chosen
from strata_jax.engine import loading
from strata_jax.engine.engine import Engine
from strata_jax.engine.prompts import AnyPrompt, encode_prompt
from strata_jax.errors import StrataError
from strata_jax.files import check_output
from strata_jax.options import GenerateOptions, LoadOptions
from strata_jax.placement.expert_profile import PROFILE
from strata_jax.text import ChatTemplate, Prompt, Tokenizer
from strata_jax.text.pictures import PictureSource


def reply_options(given: Given) -> Given:
    """The keywords for `Engine.stream` that were given, checked."""
    options = chosen(given, GenerateOptions)
    checked = GenerateOptions.of(**options)
    return {name: getattr(checked, name) for name in options}


def opening_messages(given: Given) -> list[dict[str, Any]]:
    return [{"role": "system", "content": given["system"]}] if "system" in given else []


def user_message(text: str, pictures: Sequence[PictureSource]) -> dict[str, Any]:
    shown = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*shown, {"type": "text", "text": text}]}


def template_variables(given: Given) -> dict[str, Any]:
    return {"enable_thinking": given["thinking"]} if "thinking" in given else {}


def encoded(prompt: AnyPrompt, given: Given) -> Prompt:
    """From the model's headers alone."""
    options = LoadOptions.of(**chosen(given, LoadOptions))
    checkpoint = loading.open_model(given["model"], options)
    context = (
        options.max_context
        if isinstance(options.max_context, int)
        else loading.plan_for(checkpoint, options).max_context
    )
    tokenizer = Tokenizer(checkpoint.vocabulary)
    template = ChatTemplate.of(checkpoint, tokenizer, options.image_max_tokens)
    return encode_prompt(prompt, tokenizer, template, checkpoint.config.vocab, context, **template_variables(given))


def _check_profile(path: str, model: str, options: LoadOptions) -> None:
    check_output(path, PROFILE)  # it may be the one that --expert-profile names, which is then brought up to date
    if not loading.plan_for(loading.open_model(model, options), options).has_expert_cache:
        raise StrataError("--save-expert-profile needs an expert cache to count uses; add --expert-cache N")


@contextlib.contextmanager
def loaded(given: Given) -> Iterator[Engine]:
    options, profile = chosen(given, LoadOptions), given.get("save_expert_profile")
    if profile is not None:
        _check_profile(profile, given["model"], LoadOptions.of(**options))
    with Engine.load(given["model"], **options) as engine:
        try:
            yield engine
        except (KeyboardInterrupt, BrokenPipeError):
            stats = engine.stats()
            if profile is not None and stats.expert_hits + stats.expert_misses:  # or an empty one would replace it
                engine.save_expert_profile(profile)
            raise
        if profile is not None:
            engine.save_expert_profile(profile)
