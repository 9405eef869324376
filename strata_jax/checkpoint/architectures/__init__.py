"""One file for each architecture. The rest of the project asks these descriptions, and never tests a name."""

from strata_jax.checkpoint.architectures import (
    granitemoe,
    llama,
    qwen3,
    qwen3moe,
    qwen3next,
    qwen4,
    qwen4exp,
    qwen4moe,
    qwen35,
    qwen35moe,
)
from strata_jax.checkpoint.architectures.terms import Architecture
from strata_jax.errors import StrataError

_MODULES = (qwen4exp, qwen4moe, qwen4, qwen35moe, qwen35, qwen3next, qwen3moe, qwen3, llama, granitemoe)
ARCHITECTURES: dict[str, Architecture] = {module.ARCHITECTURE.name: module.ARCHITECTURE for module in _MODULES}


def by_gguf_name(name: str) -> Architecture:
    return _one_of(name, {each.name: each for each in ARCHITECTURES.values() if each.gguf})


def by_model_type(model_type: str) -> Architecture:
    known = {each.transformers.model_type: each for each in ARCHITECTURES.values()}
    return _one_of(model_type.removesuffix("_text"), known)


def _one_of(name: str, known: dict[str, Architecture]) -> Architecture:
    if name not in known:
        raise StrataError(f"unknown architecture {name[:80]!r}; supported are {', '.join(known)}")
    return known[name]
