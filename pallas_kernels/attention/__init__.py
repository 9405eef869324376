"""Attention: appending to the K/V cache, choosing blocks for sparse attention, and attending."""

from pallas_kernels.attention.attend import attend
from pallas_kernels.attention.by_row import KERNEL_GROUP
from pallas_kernels.attention.cache import CAPACITY_STEP, KV_TYPES, KeyValues, append
from pallas_kernels.attention.heads import KERNEL_HEAD_DIMS, rope_turns
from pallas_kernels.attention.indexer import INDEX_BLOCK, IndexCache, index_append
from pallas_kernels.attention.selection import select_blocks

__all__ = [
    "CAPACITY_STEP",
    "INDEX_BLOCK",
    "KERNEL_GROUP",
    "KERNEL_HEAD_DIMS",
    "KV_TYPES",
    "IndexCache",
    "KeyValues",
    "append",
    "attend",
    "index_append",
    "rope_turns",
    "select_blocks",
]
