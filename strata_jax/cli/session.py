"""What the commands that run a model share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import strata_jax
from strata_jax.cli.flags import Given, chosen
from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions, LoadOptions


def reply_options(given: Given) -> Given:
    """The keywords for `Engine.stream`, checked now because loading may take minutes."""
    options = chosen(given, GenerateOptions)
    checked = GenerateOptions.of(**options)
    return {name: getattr(checked, name) for name in options}


def opening_messages(given: Given) -> list[dict[str, Any]]:
    return [{"role": "system", "content": given["system"]}] if "system" in given else []


def template_variables(given: Given) -> dict[str, Any]:
    return {"enable_thinking": given["thinking"]} if "thinking" in given else {}


@contextlib.contextmanager
def loaded(given: Given) -> Iterator["strata_jax.Engine"]:
    options, profile = chosen(given, LoadOptions), given.get("save_expert_profile")
    LoadOptions.of(**options)  # before JAX is imported
    if profile is not None and (Path(profile).is_dir() or not os.access(Path(profile).parent, os.W_OK)):
        raise StrataError(f"--save-expert-profile {profile}: no file can be written there")
    with strata_jax.Engine.load(given["model"], **options) as engine:
        if profile is not None and all(stage.cache_slots is None for stage in engine.plan.stages):
            raise StrataError("--save-expert-profile needs an expert cache to count uses; add --expert-cache N")
        yield engine
        if profile is not None:
            engine.save_expert_profile(profile)
