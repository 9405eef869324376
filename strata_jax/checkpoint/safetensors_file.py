"""The safetensors container. Its header is read here because the library does not tell where a tensor lies."""

from collections.abc import Iterable
from pathlib import Path

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.fields import parse_json, read_json
from strata_jax.checkpoint.storage import Folder, StoredFile
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

INDEX = "model.safetensors.index.json"
_MAX_HEADER = 100_000_000  # the format's own limit


def weight_files(folder: Path, weights: Folder) -> list[str]:
    """The names of the files that hold the weights, whether they are there or not. `folder` has their index."""
    if weights.holds("model.safetensors") or not (folder / INDEX).exists():
        return ["model.safetensors"]
    files = read_json(folder / INDEX).child("weight_map")
    names = sorted({files.text(tensor) for tensor in files.values})
    if any(Path(name).name != name for name in names):
        raise StrataError(f"{INDEX} names files outside its folder")
    return names


def read_safetensors(folder: Folder, names: Iterable[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in names:
        if not folder.holds(name):
            raise StrataError(f"{name} is missing")
        try:
            tensors |= _read_one(folder.open(name))
        except StrataError as error:
            raise StrataError(f"{name}: {error}") from error
    return tensors


def _read_one(file: StoredFile) -> dict[str, Tensor]:
    size = file.size
    length = int.from_bytes(file.read(0, min(size, 8)).tobytes(), "little")
    if length > _MAX_HEADER:
        raise StrataError(f"not a safetensors file: its header would have an absurd {length} bytes")
    if 8 + length > size:
        raise StrataError(f"the file is cut off inside its header, after {size} bytes")
    header = parse_json(file.read(8, length).tobytes(), "the header")
    tensors = {}
    for name in header.values.keys() - {"__metadata__"}:
        entry = header.child(name)
        dtype, shape, span = entry.text("dtype"), entry.items("shape", int) or [1], entry.items("data_offsets", int)
        if dtype not in (*quants.FLOAT_TYPES, "I64"):
            raise StrataError(f"tensor {name} has type {dtype}, not supported")
        if len(span) != 2 or span[0] < 0 or min(shape) < 1:
            raise StrataError(f"tensor {name} has shape {shape} and offsets {span}")
        tensor = tensors[name] = Tensor.from_file(file, 8 + length + span[0], shape, dtype)
        if span[1] - span[0] != tensor.nbytes:
            raise StrataError(f"tensor {name} takes {tensor.nbytes} bytes, but the offsets give it {span[1] - span[0]}")
        if (end := 8 + length + span[1]) > size:
            raise StrataError(f"the file is cut off: it has {size} bytes, and tensor {name} ends at byte {end}")
    return tensors
