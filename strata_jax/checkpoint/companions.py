"""What a GGUF is, going by its name: a model, or an MTP sidecar or n-gram table that goes with one."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from strata_jax.checkpoint.gguf_file import model_name, shard_names

_SIDECAR = re.compile(r"^(?i:mtp)[-_.]|[-_.]mtp-")  # models that hold the layer have "-MTP-" in their names
_TABLE = re.compile(r"(?<!no-)(?<![a-z0-9])ple(?![a-z0-9])", re.IGNORECASE)
_OTHER = re.compile(r"mmproj|imatrix|dflash-|eagle3-|dspark-")


def models(names: Iterable[str]) -> list[str]:
    kinds = (_SIDECAR, _TABLE, _OTHER)
    return [name for name in _first_shards(names) if not any(kind.search(model_name(name)) for kind in kinds)]


def sidecars_for(model: str, names: Iterable[str]) -> list[str]:
    """Those that suit `model` best; several if they do so equally."""
    return _nearest(model, [name for name in _first_shards(names) if _SIDECAR.search(model_name(name))])


def tables_for(model: str, names: Iterable[str]) -> list[str]:
    """The same for n-gram tables. The converter names a pair no-ple-X and ple-X."""
    tables = [name for name in _first_shards(names) if _TABLE.search(model_name(name)) and name != model]
    return _nearest(model, [name for name in tables if f"no-{model_name(name)}" == model_name(model)] or tables)


def quantisation(name: str) -> str:
    """The last word of the name, such as Q4_K_M."""
    return re.split(r"[-.]", model_name(name))[-1].upper()


def _first_shards(names: Iterable[str]) -> list[str]:
    return sorted({shard_names(name)[0] for name in names if name.endswith(".gguf")})


def _nearest(model: str, candidates: list[str]) -> list[str]:
    """By the folders shared with the model, then by the same quantisation, then by bits per weight."""

    def bits(name: str) -> int:
        digits = re.search(r"\d{1,2}", quantisation(name))
        return int(digits[0]) if digits else 0

    def distance(name: str) -> tuple[int, bool, int]:
        shared = set(PurePosixPath(model).parents) & set(PurePosixPath(name).parents)
        return -len(shared), quantisation(name) != quantisation(model), abs(bits(name) - bits(model))

    least = min(map(distance, candidates), default=None)
    return [name for name in candidates if distance(name) == least]
