"""The order in which experts deserve a slot: its file, and filling a cache from it."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.expert_cache import Directory, ExpertCache, fetch
from strata_jax.errors import StrataError
from strata_jax.files import user_path, write_text
from strata_jax.model import Decoder
from strata_jax.model.transfer import zeros_on
from strata_jax.placement.plan import StagePlan, slot_bytes

FORMAT, VERSION = "strata-jax expert profile", 1
type Order = Sequence[tuple[int, int]]  # (layer, expert), the most used first

_fetch_in_place = jax.jit(fetch, static_argnames="implementation", donate_argnums=0)


def read_profile(path: str | os.PathLike[str], layers: int, experts: int) -> Order:
    try:
        stored = json.loads(user_path(path).read_bytes())
    except OSError as error:
        raise StrataError(f"--expert-profile {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path} is not an expert profile: {error}") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise StrataError(f"{path} is not an expert profile")
    if stored.get("version") != VERSION:
        raise StrataError(f"{path} has format version {stored.get('version')}; this release reads version {VERSION}")
    if (stored.get("layers"), stored.get("experts")) != (layers, experts):
        made_for = f"{stored.get('layers')} layers of {stored.get('experts')} experts"
        raise StrataError(f"{path} was made for {made_for}; this model has {layers} of {experts}")
    order = stored.get("order")
    for pair in order if isinstance(order, list) else [order]:
        match pair:
            case [int(layer), int(expert)] if 0 <= layer < layers and 0 <= expert < experts:
                continue
        raise StrataError(f"{path}: {json.dumps(pair)[:40]} in its order is not a [layer, expert] of this model")
    return list(dict.fromkeys(map(tuple, order)))  # type: ignore[arg-type]


def write_profile(path: str | os.PathLike[str], uses: np.ndarray, earlier: Order) -> None:
    """`uses` is int[layers, experts]. Experts that were not used keep their `earlier` order, after the rest."""
    ranked = np.argsort(-uses, axis=None, kind="stable")[: np.count_nonzero(uses)]
    order = list(dict.fromkeys([*(divmod(int(each), uses.shape[1]) for each in ranked), *earlier]))
    stored = {"format": FORMAT, "version": VERSION, "layers": uses.shape[0], "experts": uses.shape[1], "order": order}
    write_text(path, json.dumps(stored) + "\n")


def new_cache(decoder: Decoder, stage: StagePlan, order: Order, device: Any) -> ExpertCache:
    """A stage's cache, holding the first of its own experts in `order`. The last of those is the first victim."""
    assert stage.cache_slots is not None
    slots, hosts = stage.cache_slots, [layer.ffn.experts.data for layer in decoder.layers]
    layers, experts = len(hosts), len(hosts[0])

    def integers(shape: Any, value: int) -> np.ndarray:
        return np.full(shape, value, np.int32)

    never = -slots - 1
    tables = (
        integers((layers, experts), -1),
        integers(slots, -1),
        integers(slots, never),
        integers((layers, experts), 0),
    )
    empty = Directory(*tables, integers(1, 0), integers((layers, 2), 0))  # type: ignore[arg-type]
    pool = zeros_on(device, jax.ShapeDtypeStruct((slots, slot_bytes(decoder) // 4), hosts[0].dtype))
    cache = ExpertCache(pool, jax.device_put(empty, device))
    keys = [(layer - stage.layers.start) * experts + expert for layer, expert in order if layer in stage.layers][:slots]
    if not keys:
        return cache
    stamps = integers(layers * experts + 1, never)
    stamps[keys] = -1 - np.arange(len(keys))
    for number, (host, own) in enumerate(zip(hosts, stamps[:-1].reshape(layers, experts), strict=True)):
        wanted = np.where(own > never, np.arange(experts, dtype=np.int32), np.int32(-1))
        cache, _ = _fetch_in_place(
            cache, host, np.int32(number), wanted, implementation=decoder.layers[0].implementation
        )
    filled = jax.device_get(cache.directory)
    directory = dataclasses.replace(empty, slot_of=filled.slot_of, owner=filled.owner, stamp=stamps[filled.owner])
    return ExpertCache(cache.pool, jax.device_put(directory, device))
