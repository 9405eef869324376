"""The directory in which the Strata engine keeps a Flash-Next MTP layer."""

from pathlib import Path

import numpy as np

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.hf_tensors import draft_from_hf
from strata_jax.checkpoint.layout import draft_config
from strata_jax.checkpoint.storage import LocalFile
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError
from strata_jax.files import read_text


def read_strata_directory(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    if not (config.hyper and config.moe):
        raise StrataError(f"this draft head was made for another model: Flash-Next, not {config.architecture}")
    dense = draft_from_hf(_dense(folder), config, offset=False)
    return dense | _experts(folder / "experts.bin", draft_config(dense, config))


def _dense(folder: Path) -> dict[str, Tensor]:
    """dense.txt lists the tensors of dense.bin, one `name kind rows columns offset bytes` a line."""
    data, tensors = LocalFile(folder / "dense.bin"), {}
    size = data.size
    for line in read_text(folder / "dense.txt", "list of tensors").splitlines():
        match line.split():
            case []:
                continue
            case [name, "f32" | "bf16" | "q8_0" as kind, *numbers] if len(numbers) == 4 and _are_counts(numbers):
                rows, columns, offset, count = map(int, numbers)
            case _:
                raise StrataError(f"dense.txt has the unreadable line {line[:80]!r}")
        shape = (columns,) if rows == 1 else (rows, columns)
        tensor = tensors[f"mtp.{name}"] = Tensor.from_file(data, offset, shape, kind.upper())
        if not 0 < count == tensor.nbytes:
            raise StrataError(f"tensor {name} takes {tensor.nbytes} bytes, but dense.txt gives it {count}")
        if offset + count > size:
            raise StrataError(f"dense.bin is cut off: it has {size} bytes, and tensor {name} ends at {offset + count}")
    return tensors


def _are_counts(words: list[str]) -> bool:
    return all(word.isdecimal() and len(word) < 20 for word in words)


def _experts(path: Path, config: ModelConfig) -> dict[str, Tensor]:
    """One Q2_0 record an expert, in four planes: gate and up codes, down codes, then the scales of both."""
    assert config.moe
    experts, inner, width = config.moe.experts, config.moe.width, config.width
    size = 3 * inner * quants.row_bytes(width, "Q2_0")
    if (found := path.stat().st_size) != experts * size:
        raise StrataError(f"experts.bin has {found} bytes, but the head's {experts} experts take {experts * size}")
    records = Tensor.from_file(path, 0, (experts, size), "I8")
    blocks = inner * width // 64  # in one matrix

    def view(rows: int, columns: int, chosen: slice) -> Tensor:
        def read_rows(start: int, stop: int) -> np.ndarray:
            raw = records.read(start // rows, -(-stop // rows))
            planes = raw[:, 48 * blocks :].reshape(-1, 3 * blocks, 2), raw[:, : 48 * blocks].reshape(-1, 3 * blocks, 16)
            # Cut into rows of this matrix's width, a record is the rows of gate and up in turn, then those of down.
            matrices = [plane.reshape(len(raw), 3 * rows, columns // 64, -1)[:, chosen] for plane in planes]
            out = np.concatenate(matrices, axis=-1).reshape(len(raw) * rows, -1)
            return out[start % rows :][: stop - start]

        def take_rows(picked: np.ndarray) -> np.ndarray:
            return np.array([read_rows(row, row + 1)[0] for row in picked.tolist()], np.uint8)

        return Tensor((experts, rows, columns), "Q2_0", read_rows, take_rows, records.files)

    return {
        "ffn_gate_exps": view(inner, width, slice(0, 2 * inner, 2)),
        "ffn_up_exps": view(inner, width, slice(1, 2 * inner, 2)),
        "ffn_down_exps": view(width, inner, slice(2 * width, None)),
    }
