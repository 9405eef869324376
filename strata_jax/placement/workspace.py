"""Upper estimates of the memory that programs need beyond weights and state."""

from pallas_kernels.attention import INDEX_BLOCK
from pallas_kernels.attention.selection import SCORES_AT_ONCE
from strata_jax.checkpoint import ModelConfig

GPU_RUNTIME = 768 << 20  # the CUDA context, loaded programs and cuBLAS
_FLOAT = 4
_RESIDUAL_COPIES = 6  # in, out, normalised, gates, and the next chunk's
_LOGIT_COPIES = 8  # penalties, filters and noise; scoring reads 8 tiles at a time


def _mixer_floats(config: ModelConfig) -> int:
    attention = 4 * config.attention.heads * config.attention.head_dim
    return max(attention, 4 * config.delta.channels if config.delta else 0)


def for_drafter(config: ModelConfig, chunk: int, window_rows: int) -> int:
    per_row = _RESIDUAL_COPIES * config.streams * config.width + _mixer_floats(config)
    return _FLOAT * (chunk * per_row + _LOGIT_COPIES * window_rows * config.vocab)


def for_model(config: ModelConfig, chunk: int, window_rows: int, capacity: int) -> int:
    # A layer's expert outputs live on until the next layer's first norm, so two sets overlap.
    routed = config.moe.used * (2 * config.width + config.moe.width) if config.moe else 3 * config.ffn_width
    dequantised = config.width * max(_mixer_floats(config), config.ffn_width)
    scores = min(SCORES_AT_ONCE, chunk * capacity // INDEX_BLOCK) if config.indexer else 0
    return for_drafter(config, chunk, window_rows) + _FLOAT * (chunk * routed + dequantised + scores)
