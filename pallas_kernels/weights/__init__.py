"""Quantised weights: GGUF's block formats, their tiled form in memory, and its decoder inside a kernel."""

from pallas_kernels.weights.formats import FORMATS, dequantize_blocks
from pallas_kernels.weights.tiles import PLAIN, TILE_ROWS, Experts, Layout, Matrix, pack, rearrange, unpack

__all__ = [
    "FORMATS",
    "PLAIN",
    "TILE_ROWS",
    "Experts",
    "Layout",
    "Matrix",
    "dequantize_blocks",
    "pack",
    "rearrange",
    "unpack",
]
