"""Attention: appending to the K/V cache, choosing blocks for sparse attention, and attending."""

from pallas_kernels.attention.attend import attend
from pallas_kernels.attention.by_row import KERNEL_GROUP
from pallas_kernels.attention.cache import append
from pallas_kernels.attention.heads import KERNEL_HEAD_DIMS, rope_turns
from pallas_kernels.attention.indexer import empty_ring, index_append
from pallas_kernels.attention.pages import INDEX_BLOCK, KV_TYPES, PAGE, PageFormat, Pages, with_own_pages
from pallas_kernels.attention.selection import select_blocks

__all__ = [
    "INDEX_BLOCK",
    "KERNEL_GROUP",
    "KERNEL_HEAD_DIMS",
    "KV_TYPES",
    "PAGE",
    "PageFormat",
    "Pages",
    "append",
    "attend",
    "empty_ring",
    "index_append",
    "rope_turns",
    "select_blocks",
    "with_own_pages",
]
