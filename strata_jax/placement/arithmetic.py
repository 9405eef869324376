"""Whether a device runs the kernels or the references, and in which form it holds its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pallas_kernels import attention, deltanet, hyper
from pallas_kernels.simt import Implementation
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.errors import StrataError
from strata_jax.placement.devices import Capability

_WIDEN_UP_TO = 6 << 30  # bytes as float32; the reference is several times faster so on a CPU
_TINY = 256 << 20  # bytes as float32; such a model would spend longer compiling a CPU's own products than they save
_TABLE = "per_layer_token_embd"


@dataclass(frozen=True)
class Arithmetic:
    """It follows from the model and the kind of device alone, so placement never reaches it."""

    implementation: Implementation
    widen: bool
    reason: str
    for_cpu: bool = False  # as in `Source`

    @property
    def has_exact_chunks(self) -> bool:
        """Whether a chunk can have the bits of windows."""
        return self.implementation != "reference" or self.for_cpu


def _matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: each for name, each in tensors.items() if len(each.shape) > 1 and name != _TABLE and "conv1d" not in name
    }


def _kernel_gap(config: ModelConfig, matrices: Mapping[str, Tensor]) -> str | None:
    heads, delta, indexer = config.attention, config.delta, config.indexer
    narrowest = min(heads.head_dim, indexer.dim) if indexer else heads.head_dim
    fits = {
        "rows whose length is not a multiple of 64": all(each.shape[-1] % 64 == 0 for each in matrices.values()),
        f"attention heads of {heads.head_dim}": heads.head_dim in attention.KERNEL_HEAD_DIMS,
        "so many query heads for each K/V head": heads.heads <= attention.KERNEL_GROUP * heads.kv_heads,
        f"RoPE over {heads.rope_dims} values": heads.rope_dims in (16, 32, 64, 128, 256)
        and heads.rope_dims <= narrowest,
        "this DeltaNet's heads": not delta
        or (delta.key_dim, delta.value_dim, delta.conv_taps) == (*[deltanet.KERNEL_DIM] * 2, deltanet.KERNEL_TAPS),
        "this indexer": not indexer
        or (indexer.dim in attention.KERNEL_HEAD_DIMS and indexer.heads <= 16 and indexer.budget < 16384),
        "this number of streams": config.streams in (1, hyper.KERNEL_STREAMS),
        "a stream mixer of this rank": not config.hyper or config.hyper.rank <= hyper.MOST_KERNEL_RANK,
        "so many experts": not config.moe or (config.moe.experts <= 1024 and config.moe.used <= 16),
    }
    return next((gap for gap, holds in fits.items() if not holds), None)


def _on_a_cpu(matrices: Mapping[str, Tensor], kernels: str, *, prefer_float32: bool) -> Arithmetic:
    widened_bytes = 4 * sum(math.prod(each.shape) for each in matrices.values())
    can_widen = widened_bytes <= _WIDEN_UP_TO
    if kernels == "auto" and widened_bytes > _TINY and not (prefer_float32 and can_widen):
        return Arithmetic("reference", False, "XLA loops for a CPU, on weights that stay packed", for_cpu=True)
    form = "widened to float32" if can_widen else "that stay quantised"
    return Arithmetic("reference", can_widen, f"jax.numpy on weights {form}")


def choose_arithmetic(
    config: ModelConfig,
    tensors: Mapping[str, Tensor],
    device: Capability,
    kernels: str,
    *,
    prefer_float32: bool = False,
) -> Arithmetic:
    """With `prefer_float32`, a CPU widens any model that is small enough."""
    if config.indexer and config.indexer.block != attention.INDEX_BLOCK:
        raise StrataError(f"sparse attention over blocks of {config.indexer.block} tokens is not supported, only of 4")
    matrices = _matrices(tensors)
    gap = _kernel_gap(config, matrices)
    if kernels == "interpret":
        if gap:
            raise StrataError(f"--kernels interpret: the kernels do not take {gap}")
        return Arithmetic("interpret", False, "Pallas kernel bodies, interpreted")
    if all(each.type == "F32" for each in matrices.values()):
        return Arithmetic("reference", True, "jax.numpy in float32, as the weights are F32")
    if device.platform == "cpu":
        return _on_a_cpu(matrices, kernels, prefer_float32=prefer_float32)
    if kernels == "reference":
        return Arithmetic("reference", False, "jax.numpy, as --kernels asks")
    if gap or not device.kernels:
        cause = gap or f"compute capability {device.compute_capability}"
        return Arithmetic(
            "reference", False, f"falling back to jax.numpy, which is slow: the kernels do not take {cause}"
        )
    return Arithmetic("cuda", False, "Pallas kernels")
