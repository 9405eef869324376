"""A digest of all that decides the bits of a saved conversation, apart from its own text. Placement is not in it."""

import hashlib
import importlib.metadata
import logging
import platform
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from strata_jax.checkpoint import Checkpoint, Tensor
from strata_jax.checkpoint.storage import LocalFile
from strata_jax.conversations.entries import Store
from strata_jax.conversations.folder import FORMAT_VERSION, Folder
from strata_jax.errors import StrataError
from strata_jax.model.patches import code_digest
from strata_jax.options import LoadOptions
from strata_jax.placement.devices import Capability
from strata_jax.placement.plan import Plan
from strata_jax.progress import reading
from strata_jax.sizes import format_size

logger = logging.getLogger(__name__)

_PIECE_BYTES = 16 << 20
_READERS = 8


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


def _digest_of_contents(file: LocalFile) -> bytes:
    def of_piece(start: int) -> bytes:
        return hashlib.sha256(file.read(start, min(_PIECE_BYTES, file.size - start)).data).digest()

    digest = hashlib.sha256()
    with reading("identifying the weights", file.size) as advance, ThreadPoolExecutor(_READERS) as readers:
        for piece in readers.map(of_piece, range(0, file.size, _PIECE_BYTES)):
            digest.update(piece)
            advance(_PIECE_BYTES)
    return digest.digest()


def _remembered_digest(file: LocalFile, folder: Folder) -> bytes:
    name = f"{_digest(file.stamp).hex()}.digest"
    if remembered := folder.read(name, {"sha256": 32}):
        return remembered["sha256"]
    logger.info("reading all of %s once, to tell its saved conversations from other models'", file.path)
    digest = _digest_of_contents(file)
    folder.write({name: {"sha256": digest}})
    return digest


def _weights(checkpoint: Checkpoint, files: Sequence[LocalFile], folder: Folder) -> dict[str, list[bytes]]:
    """Not by the order in which the files were opened, which is another at the start that downloads them."""
    by_stamp = {file.stamp: file for file in files}
    digests = {stamp: _remembered_digest(file, folder) for stamp, file in by_stamp.items()}

    def holding(tensors: Mapping[str, Tensor]) -> list[bytes]:
        holders = {file.local for tensor in tensors.values() for file in tensor.files}
        return sorted(digests[file.stamp] for file in holders if file)

    return {
        "all": sorted(digests.values()),  # not every tensor knows its file
        "trunk": holding(checkpoint.tensors),
        "draft head": holding(checkpoint.draft.tensors) if checkpoint.draft else [],
        "encoder": holding(checkpoint.encoder.tensors) if checkpoint.encoder else [],
    }


def _code() -> str:
    """A version number would not change with every change of the arithmetic."""
    if (digest := code_digest()) is None:
        raise StrataError(
            "--reuse-dir cannot tell which conversations suit this code, as a function of the package has been "
            "patched, or one of its files has changed since Python imported it; leave the flag out, or start again"
        )
    return digest


def _kind_of(device: Capability) -> object:
    """XLA compiles for the instructions that a CPU has, and their widths decide the order of sums."""
    return (platform.machine(), __cpu_features__) if device.platform == "cpu" else device.kind


def _identity(
    checkpoint: Checkpoint, files: Sequence[LocalFile], options: LoadOptions, plan: Plan, folder: Folder
) -> bytes:
    adapter = {
        name: (hashlib.sha256(np.asarray(a).tobytes() + np.asarray(b).tobytes()).digest(), scale)
        for name, (a, b, scale) in sorted(checkpoint.adapter.items())
    }
    facts = {
        "format": FORMAT_VERSION,
        "code": _code(),
        "libraries": [importlib.metadata.version(name) for name in ("jax", "jaxlib")],
        "weights": _weights(checkpoint, files, folder),
        "config": checkpoint.config,
        "encoder": checkpoint.encoder and checkpoint.encoder.config,
        "quantize": options.quantize,
        "adapter": adapter,
        "draft head": plan.draft_device and {"joint norm": plan.joint_norm},  # its K/V is part of each page
        "kv": plan.shape.kv,
        "arithmetic": (plan.arithmetic.implementation, plan.arithmetic.widen, plan.arithmetic.for_cpu, plan.invariant),
        "kind of device": [_kind_of(stage.device) for stage in plan.stages for _ in stage.layers],
    }
    return _digest(facts)


def open_store(checkpoint: Checkpoint, files: Sequence[LocalFile], options: LoadOptions, plan: Plan) -> Store:
    """`files` are all that the checkpoint was opened from."""
    assert files
    folder = Folder(options.reuse_dir, options.reuse_disk)
    logger.info("conversations are kept in %s, up to %s", folder.path, format_size(folder.limit))
    return Store(folder, _identity(checkpoint, files, options, plan, folder))
