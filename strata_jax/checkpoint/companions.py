"""What a GGUF's name suggests that it is: a model, or a companion such as an MTP sidecar or a picture encoder.

A name that begins with a companion's word is taken at that word. Models also have these words inside their names, to
say that they hold an MTP layer or were quantised with an importance matrix. There, only the header can tell.
"""

import enum
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from strata_jax.checkpoint.gguf_file import model_name, shard_names

_SIDECAR = re.compile(r"(?<![a-z0-9])mtp(?![a-z0-9])", re.IGNORECASE)
_TABLE = re.compile(r"(?<!no-)(?<![a-z0-9])ple(?![a-z0-9])", re.IGNORECASE)
_OTHER = re.compile(r"mmproj|imatrix|dflash|eagle3|dspark", re.IGNORECASE)
_KINDS = (_SIDECAR, _TABLE, _OTHER)
_ENCODER_TYPES = ("f16", "bf16", "q8_0", "f32")  # best first: a GPU multiplies in float16
_NAMES_NO_MODEL = re.compile(r"(?<![a-z0-9])(mmproj|model|gguf|b?fp?(16|32)|q\d\w*)(?![a-z0-9])")


class GgufKind(enum.Enum):
    MODEL = enum.auto()
    DRAFT_HEAD = enum.auto()
    TABLE = enum.auto()
    OTHER = enum.auto()


type KindOf = Callable[[str], GgufKind]  # reads the header of the file of that name


def possible_models(names: Iterable[str]) -> list[str]:
    return [name for name in _first_shards(names) if not any(kind.match(model_name(name)) for kind in _KINDS)]


def is_doubtful(name: str) -> bool:
    """Whether one of `possible_models` may as well be a companion."""
    return any(kind.search(model_name(name)) for kind in _KINDS)


def sidecars_for(model: str, names: Iterable[str], kind_of: KindOf) -> list[str]:
    """Those that suit `model` best; several if they do so equally."""
    marked = [name for name in _first_shards(names) if _SIDECAR.search(model_name(name)) and name != model]
    heads = [name for name in marked if _SIDECAR.match(model_name(name)) or kind_of(name) is GgufKind.DRAFT_HEAD]
    return _nearest(model, heads)


def tables_for(model: str, names: Iterable[str]) -> list[str]:
    """The same for n-gram tables. The converter names a pair no-ple-X and ple-X."""
    tables = [name for name in _first_shards(names) if _TABLE.search(model_name(name)) and name != model]
    return _nearest(model, [name for name in tables if f"no-{model_name(name)}" == model_name(model)] or tables)


def encoders_among(names: Iterable[str]) -> list[str]:
    return [name for name in _first_shards(names) if "mmproj" in model_name(name).lower()]


def encoder_name(model: str) -> str:
    """The name that suits `model` best of all."""
    return f"mmproj-{model_name(model)}.gguf"


def encoders_for(model: str, encoders: Iterable[str]) -> list[list[str]]:
    """Those whose names suit `model`: the best first, and together if they do so equally.

    An encoder is named after its model, as in mmproj-NAME-F16, or after none, as in mmproj-F16.
    """

    def words(name: str) -> str:
        telling = _NAMES_NO_MODEL.sub("", model_name(name).lower())
        return "".join(f"-{word}-" for word in re.findall(r"[a-z0-9]+", telling))

    def distance(name: str) -> tuple[bool, int, int, int]:
        kind = quantisation(name).lower().replace("fp", "f")
        rank = _ENCODER_TYPES.index(kind) if kind in _ENCODER_TYPES else len(_ENCODER_TYPES)
        is_another = PurePosixPath(name).name != encoder_name(model)
        return is_another, -_shared_folders(model, name), -len(words(name)), rank

    suited = sorted((name for name in encoders if words(name) in words(model)), key=distance)
    return [list(alike) for _, alike in itertools.groupby(suited, distance)]


def quantisation(name: str) -> str:
    """The last word of the name, such as Q4_K_M."""
    return re.split(r"[-.]", model_name(name))[-1].upper()


def _first_shards(names: Iterable[str]) -> list[str]:
    return sorted({shard_names(name)[0] for name in names if name.endswith(".gguf")})


def _shared_folders(model: str, name: str) -> int:
    return len(set(PurePosixPath(model).parents) & set(PurePosixPath(name).parents))


def _nearest(model: str, candidates: list[str]) -> list[str]:
    """By the folders shared with the model, then by the same quantisation, then by bits per weight."""

    def bits(name: str) -> int:
        digits = re.search(r"\d{1,2}", quantisation(name))
        return int(digits[0]) if digits else 0

    def distance(name: str) -> tuple[int, bool, int]:
        return -_shared_folders(model, name), quantisation(name) != quantisation(model), abs(bits(name) - bits(model))

    least = min(map(distance, candidates), default=None)
    return [name for name in candidates if distance(name) == least]
