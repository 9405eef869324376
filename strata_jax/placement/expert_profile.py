"""The order in which experts deserve a slot, and its file."""

import json
import os
from collections.abc import Sequence

import numpy as np

from strata_jax.errors import StrataError
from strata_jax.files import FileKind, user_path, write_text

FORMAT, VERSION = "strata-jax expert profile", 1
PROFILE = FileKind("an expert profile", rb'.{0,3}\s*\{.*"format"\s*:\s*"' + FORMAT.encode())
type Order = Sequence[tuple[int, int]]  # (layer, expert), the most used first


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
        raise StrataError(f"{path} has format version {stored.get('version')!r}; this release reads version {VERSION}")
    if (stored.get("layers"), stored.get("experts")) != (layers, experts):
        made_for = f"{stored.get('layers')!r} layers of {stored.get('experts')!r} experts"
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
    write_text(path, json.dumps(stored) + "\n", PROFILE)
