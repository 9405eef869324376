"""The memory that programs need beyond weights and state. `experiments.offline_compile` holds it to what compiles."""

import math

from pallas_kernels.attention import INDEX_BLOCK
from pallas_kernels.attention.selection import SCORES_AT_ONCE
from pallas_kernels.rows import MOST_WINDOW_ROWS
from strata_jax.checkpoint import ModelConfig

GPU_RUNTIME = 832 << 20  # the CUDA context, loaded programs and cuBLAS. With an encoder, 779 MiB have been seen.
GPU_GAPS = 96 << 20  # that the allocator leaves between weights and state
HOST_RUNTIME = 5376 << 20  # at full size, compiling everything takes the process to about 5.05 GiB (derived)
STEP_READERS = 96 << 20  # four Pythons, which import little
PAGES_AT_ONCE = 4  # on their way between a device and RAM
_FLOAT = 4
_FRAGMENTATION = 1.2  # as a chunk's arrays come and go
_SAMPLING_COPIES = 8  # of the logits: penalties, filters and noise
_SCORING_COPIES = 4
_PICKS_FOR_ALL = 32  # of the average expert


def _mixer_floats(config: ModelConfig) -> int:
    attention = 4 * config.attention.heads * config.attention.head_dim
    return max(attention, 4 * config.delta.channels if config.delta else 0)


def for_decoding(config: ModelConfig, window_rows: int) -> int:
    return _FLOAT * _SAMPLING_COPIES * window_rows * config.vocab


def for_pages(page_bytes: int) -> int:
    return (PAGES_AT_ONCE + 1) * page_bytes


def for_drafter(config: ModelConfig, chunk: int, window_rows: int) -> int:
    per_row = 6 * config.streams * config.width + _mixer_floats(config)
    return _FLOAT * chunk * per_row + for_decoding(config, window_rows)


def copies_experts_ahead(config: ModelConfig, rows: int) -> bool:
    """With an expert cache on kernels: whether a chunk is so large that it wants nearly all experts."""
    return config.moe is not None and rows * config.moe.used >= _PICKS_FOR_ALL * config.moe.experts


def for_chunk(config: ModelConfig, chunk: int, capacity: int, staged: int, *, ahead: bool = False) -> int:
    """`staged` is the bytes of a layer's experts, if they come from host RAM. With `ahead`, so do the next layer's."""
    residual, moe = config.streams * config.width, config.moe
    update = config.width * (1 + moe.used if moe else 1)  # which the next layer's first norm adds
    between_layers = 3 * residual + (0 if ahead else 2 * update)  # a layer's input and output, and the last chunk's

    scores = min(SCORES_AT_ONCE, chunk * capacity // INDEX_BLOCK) if config.indexer else 0
    in_mixer = _FLOAT * (chunk * (residual + _mixer_floats(config)) + scores)
    hidden = moe.used * moe.width if moe else 3 * config.ffn_width
    in_feed_forward = _FLOAT * chunk * (residual + hidden) + (_FLOAT * chunk * update if ahead else staged)
    dequantised = config.width * max(_mixer_floats(config), 2 * config.ffn_width)  # bytes of the largest matrix

    layer = _FLOAT * chunk * between_layers + max(in_mixer, in_feed_forward) + dequantised
    scoring = _FLOAT * (chunk * residual + _SCORING_COPIES * MOST_WINDOW_ROWS * config.vocab)
    return math.ceil(_FRAGMENTATION * max(layer, scoring)) + (2 * staged if ahead else 0)
