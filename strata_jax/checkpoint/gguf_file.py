"""The GGUF container: headers and shards.

The gguf package's reader takes many seconds over a large vocabulary and refuses Q2_0, so headers are parsed here.
"""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.fields import Fields
from strata_jax.checkpoint.storage import Folder, LocalFolder, StoredFile
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPE_NAMES = {number: name for name, number in quants.TYPE_IDS.items()}
_MAX_ENTRIES, _MAX_ITEMS, _MAX_STRING = 1 << 18, 1 << 22, 1 << 26
_LEAST_READ = 1 << 16
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True, kw_only=True)
class Metadata(Fields):
    types: Mapping[str, tuple[int, ...]]  # GGUF's id of each value's type, and then for a list that of its items


class GgufFile(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Tensor]  # under the names that the file gives them


def shard_names(name: str) -> list[str]:
    """All the files of the model that `name` belongs to, going by that name alone."""
    shard = _SHARD_NAME.fullmatch(name)
    if not shard:
        return [name]
    return [f"{shard[1]}-{number:05}-of-{shard[3]}.gguf" for number in range(1, int(shard[3]) + 1)] or [name]


def model_name(name: str) -> str:
    """A file's name without its folder, its shard number and its suffix."""
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", PurePosixPath(name).name)


def read_gguf(path: Path) -> GgufFile:
    return read_shards(LocalFolder(path.parent), path.name)


def read_shards(folder: Folder, name: str) -> GgufFile:
    """Read the header of a file and, if it is a shard, of all its siblings."""
    given = _read_one(folder.open(name))
    count = given.metadata.integer("split.count", 1, low=0, high=99999)
    if count <= 1:
        return given
    siblings = shard_names(name)
    if len(siblings) != count:
        raise StrataError(f"this is one of {count} shards, but its name does not end in -NNNNN-of-{count:05}.gguf")
    shards = []
    for index, sibling in enumerate(siblings):
        if not folder.holds(sibling):
            raise StrataError(f"shard {sibling} is missing")
        try:
            shards.append(given if sibling == name else _read_one(folder.open(sibling)))
        except StrataError as error:
            raise StrataError(f"shard {sibling}: {error}") from error
        if (shards[-1].metadata.get("split.no"), shards[-1].metadata.get("split.count")) != (index, count):
            raise StrataError(f"the header of {sibling} does not say that it is shard {index + 1} of {count}")
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    listed = sum(len(shard.tensors) for shard in shards)
    promised = shards[0].metadata.integer("split.tensors.count", listed, low=0)
    if not len(tensors) == listed == promised:
        raise StrataError(f"the shards hold {listed} tensors under {len(tensors)} names, not the promised {promised}")
    return GgufFile(shards[0].metadata, tensors)


class _Entry(NamedTuple):
    offset: int
    name: str
    tensor_type: str
    shape: tuple[int, ...]


def _read_one(file: StoredFile) -> GgufFile:
    if file.size < 4:
        raise StrataError(f"not a GGUF file: it has {file.size} bytes")
    header = _Header(file)
    metadata, entries = header.parse()
    return GgufFile(metadata, _locate(file, entries, metadata, header.position))


def _locate(file: StoredFile, entries: list[_Entry], metadata: Fields, header_end: int) -> dict[str, Tensor]:
    """Check that the tensors tile the data section: a type id with another layout would show as a gap or overlap."""
    size = file.size
    alignment = metadata.integer("general.alignment", 32)
    start = header_end + -header_end % alignment
    entries = sorted(entries)
    if entries and entries[0].offset:
        raise StrataError(f"the first tensor, {entries[0].name}, is at offset {entries[0].offset} instead of 0")
    tensors: dict[str, Tensor] = {}
    ends = [entry.offset for entry in entries[1:]] + [size - start]
    for (offset, name, tensor_type, shape), end in zip(entries, ends, strict=False):
        if name in tensors:
            raise StrataError(f"tensor {name} is listed twice")
        if not quants.fits(shape[-1], tensor_type):
            raise StrataError(f"tensor {name} has rows of {shape[-1]} values, which do not fit {tensor_type} blocks")
        tensor = tensors[name] = Tensor.from_file(file, start + offset, shape, tensor_type)
        if start + offset + tensor.nbytes > size and (end >= size - start):
            needed = start + offset + tensor.nbytes
            raise StrataError(f"the file is cut off: it has {size} bytes, and tensor {name} ends at byte {needed}")
        if not 0 <= end - offset - tensor.nbytes < alignment:
            hint = " (only the Q2_0 of 64 weights in 18 bytes is supported)" if tensor_type == "Q2_0" else ""
            raise StrataError(
                f"tensor {name}, {tensor_type} {list(shape)}, takes {tensor.nbytes} bytes,"
                f" but the offsets give it {end - offset}{hint}"
            )
    return tensors


class _Header:
    """A cursor over the header. Counts are checked before anything is allocated for them."""

    def __init__(self, file: StoredFile) -> None:
        self.file = file
        self.data = bytearray()  # the file's beginning, as far as it has been read
        self.position = 0

    def read_to(self, end: int) -> None:
        """Reads ahead by a share of what it has, since each read of a file on the hub is a request."""
        have = len(self.data)
        if end > self.file.size:
            raise StrataError(f"the file is cut off inside its header, after {self.file.size} bytes")
        if end > have:
            ahead = min(max(end, have + max(have // 2, _LEAST_READ)), self.file.size)
            self.data += self.file.read(have, ahead - have).data

    def unpack(self, layout: str) -> tuple[Any, ...]:
        start = self.position
        self.position += struct.calcsize("<" + layout)
        self.read_to(self.position)
        return struct.unpack_from("<" + layout, self.data, start)

    def parse(self) -> tuple[Metadata, list[_Entry]]:
        if self.scalar("4s") != b"GGUF":
            raise StrataError("not a GGUF file: it does not start with 'GGUF'")
        version = self.scalar("I")
        if version in (2 << 24, 3 << 24):
            raise StrataError("this GGUF is for big-endian machines; convert the model without --bigendian")
        if version not in (2, 3):
            raise StrataError(f"GGUF version {version} is not supported (little-endian versions 2 and 3 are)")
        tensors, keys = self.count("tensors", _MAX_ENTRIES), self.count("metadata keys", _MAX_ENTRIES)
        values, types = {}, {}
        for _ in range(keys):
            key, start, kind = self.string(), self.position, self.scalar("I")
            values[key] = self.value(key, kind)
            types[key] = struct.unpack_from("<2I" if kind == _ARRAY else "<I", self.data, start)
        return Metadata(values, types=types), [self.entry() for _ in range(tensors)]

    def scalar(self, code: str) -> Any:
        return self.unpack(code)[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count = self.scalar(code)
        if count > limit:
            raise StrataError(f"the header is damaged: it gives an absurd count of {count} {what}")
        return count

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        data, position, length_at, out = self.data, self.position, struct.Struct("<Q").unpack_from, []
        for _ in range(count):  # half a million turns for a large vocabulary, hence the local names
            if position + 8 > len(data):
                self.read_to(position + 8)
            (length,) = length_at(data, position)
            if length > _MAX_STRING:
                raise StrataError(f"the header is damaged: it gives an absurd count of {length} bytes in a string")
            position += 8 + length
            if position > len(data):
                self.read_to(position)
            out.append(data[position - length : position].decode(errors="replace"))
        self.position = position
        return out

    def value(self, key: str, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _SCALARS:
            value = self.scalar(_SCALARS[kind])
            return float(str(np.float32(value))) if _SCALARS[kind] == "f" else value  # 1e-06, not 9.99999997e-07
        if kind == _ARRAY:
            kind, count = self.scalar("I"), self.count(f"items in {key[:80]!r}", _MAX_ITEMS)
            if kind == _STRING:
                return self.strings(count)
            if kind in _SCALARS:
                return list(self.unpack(f"{count}{_SCALARS[kind]}"))
        raise StrataError(f"the header is damaged: key {key[:80]!r} has the unknown value type {kind}")

    def entry(self) -> _Entry:
        name = self.string()
        if len(name) > 256 or not name.isprintable():
            raise StrataError(f"the header is damaged: a tensor is named {name[:80]!r}")
        axes = self.count(f"axes in tensor {name}", 4, "I")
        shape = tuple(self.count(f"values along an axis of tensor {name}", 1 << 40) for _ in range(axes))[::-1]
        if not shape or 0 in shape:
            raise StrataError(f"tensor {name} is empty: its shape is {list(shape)}")
        number = self.scalar("I")
        if _TYPE_NAMES.get(number) not in (*quants.READABLE_TYPES, quants.FP8):
            raise StrataError(f"tensor {name} has type {number} ({_TYPE_NAMES.get(number, 'unknown')}), not supported")
        return _Entry(self.scalar("Q"), name, _TYPE_NAMES[number], shape)
