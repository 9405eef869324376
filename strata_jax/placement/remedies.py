"""Finds values of flags with which a refused plan would fit."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from strata_jax.options import LoadOptions, flag_name

type Change = dict[str, Any]  # by option name

_SHORTEST_CHUNK, _SHORTEST_CONTEXT = 64, 1024


def _halves(value: int, least: int) -> list[int]:
    return [value >> shift for shift in range(1, value.bit_length()) if value >> shift >= least]


def _savings(options: LoadOptions, chunk: int, context: int) -> dict[str, list[Any]]:
    """Each option's values that need less memory than its present one, the mildest first."""
    listed: dict[str, list[Any]] = {
        "expert_cache": ["auto"],
        "ngram_table": ["disk"],
        "prefill": [] if options.prefill == "auto" else _halves(chunk, _SHORTEST_CHUNK),
        "reuse_memory": ["auto"],
        "kv": ["bf16", "int8"] if options.kv == "f32" else ["int8"],
        "batch": _halves(options.batch, 1),
        "spec": [1] if options.spec > 1 else [],
        "max_context": _halves(context, _SHORTEST_CONTEXT),
    }
    return {name: values for name, values in listed.items() if values and values != [getattr(options, name)]}


def _changes_that_fit(savings: dict[str, list[Any]], fits: Callable[[Change], bool]) -> Iterator[Change]:
    """Each flag that is enough by itself. If there is none, some flags together."""

    def mildest(name: str, others: Change) -> Change:
        return next(change for value in savings[name] if fits(change := others | {name: value}))

    change = {name: values[-1] for name, values in savings.items()}
    if not change or not fits(change):
        return
    if enough := [name for name in savings if fits({name: change[name]})]:
        yield from (mildest(name, {}) for name in enough)
        return
    for name in reversed(savings):  # give back first what a user would miss most
        others = {each: value for each, value in change.items() if each != name}
        change = others if fits(others) else mildest(name, others)
    yield change


def advice(options: LoadOptions, chunk: int, context: int, fits: Callable[[LoadOptions], bool]) -> str:
    """`chunk` and `context` are the refused plan's."""

    def fits_with(change: Change) -> bool:
        return fits(dataclasses.replace(options, **change))

    def written(change: Change) -> str:
        values = " ".join(f"{flag_name(name)} {value}" for name, value in change.items() if value is not None)
        higher = [f"a higher {flag_name(name)}" for name, value in change.items() if value is None]
        return " and ".join(filter(None, [values, *higher]))

    savings = _savings(options, chunk, context)
    no_limits: dict[str, list[Any]] = {name: [None] for name in ("vram_limit", "ram_limit") if getattr(options, name)}
    changes = [*_changes_that_fit(savings, fits_with), *_changes_that_fit(no_limits, fits_with)]
    if no_limits and not changes:
        changes = list(_changes_that_fit(savings | no_limits, fits_with))
    ways = list(map(written, changes))
    if ways:
        return f"It fits with {', or with '.join(ways)}"
    return "No flag makes it fit. Try closing other programs, another placement or a smaller quantisation"
