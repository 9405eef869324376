"""Where K/V lies: in pages of a device's pool, which is one array of words that also holds experts.

A page has 256 positions of every layer on the device. A table says where each page of each sequence begins, so
sequences can share pages, and no sum depends on where a page lies.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache.layout import ROW_WORDS

PAGE = 256  # positions
INDEX_BLOCK = 4  # positions that share one key of sparse attention's indexer
SCALE_GROUP = 64  # int8 values that share a scale
KV_TYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "int8": jnp.uint8}


class Section(NamedTuple):
    """An array [heads, entries, dim] that every page has, such as one layer's keys."""

    first_row: int  # of the pool, counted from where the layer's share of the page begins
    heads: int
    entries: int
    dim: int
    dtype: np.dtype

    @property
    def _entry_words(self) -> int:
        return self.dim * self.dtype.itemsize // 4

    @property
    def end_row(self) -> int:
        return self.first_row + self.heads * self.entries * self._entry_words // ROW_WORDS

    def read(self, memory: Array, page: Array) -> Array:
        """The array of the page that begins at that row."""
        words = lax.dynamic_slice_in_dim(memory, page + self.first_row, self.end_row - self.first_row)
        return lax.bitcast_convert_type(words, self.dtype).reshape(self.heads, self.entries, self.dim)

    def write(self, memory: Array, page: Array, entry: Array, values: Array) -> Array:
        """Store values[n, heads, dim], each at its page and entry. Those whose page is -1 are dropped."""
        packed = values.astype(self.dtype)
        if self.dtype.itemsize < 4:
            packed = packed.reshape(*packed.shape[:2], -1, 4 // self.dtype.itemsize)
        piece = math.gcd(self._entry_words, ROW_WORDS)  # so that none crosses a row's end
        pieces = lax.bitcast_convert_type(packed, jnp.uint32).reshape(len(values), self.heads, -1, piece)
        number = jnp.arange(self.heads)[:, None] * self.entries + entry[:, None, None]
        word = number * self._entry_words + piece * jnp.arange(pieces.shape[2])
        row, column = lax.div(word, ROW_WORDS), lax.rem(word, ROW_WORDS)  # never negative, and `divmod` compiles longer
        row = jnp.where(page[:, None, None] < 0, len(memory), page[:, None, None] + self.first_row + row)
        dimensions = lax.ScatterDimensionNumbers((3,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0, 1))
        return lax.scatter(memory, jnp.stack([row, column], -1), pieces, dimensions, mode="drop")

    def view(self, memory: simt.Buffer) -> simt.Buffer:
        """In a kernel: a buffer that is addressed by page, head, entry and column."""
        return memory.view((self.heads, self.entries, self.dim), self.dtype, self.first_row)


class Stored(NamedTuple):
    """Keys or values, as `Section`s or their views. As int8, each is kept as value + 128, with a scale for every 64."""

    data: Any
    scales: Any = None

    def view(self, memory: simt.Buffer) -> "Stored":
        return Stored(self.data.view(memory), self.scales and self.scales.view(memory))


class PageFormat(NamedTuple):
    """One layer's share of a page."""

    keys: Stored
    values: Stored
    index_keys: Section | None  # the indexer's key of each complete block
    rows: int  # of the pool

    @classmethod
    def of(cls, heads: int, dim: int, kind: str, index_dim: int | None = None) -> "PageFormat":
        """`kind` is a key of `KV_TYPES`."""
        sections: list[Section] = []

        def add(heads: int, entries: int, dim: int, dtype: Any) -> Section:
            sections.append(Section(sections[-1].end_row if sections else 0, heads, entries, dim, np.dtype(dtype)))
            return sections[-1]

        def keys_or_values() -> Stored:
            data, groups = add(heads, PAGE, dim, KV_TYPES[kind]), dim // math.gcd(dim, SCALE_GROUP)
            return Stored(data, add(heads, PAGE, groups, np.float32) if kind == "int8" else None)

        keys, values = keys_or_values(), keys_or_values()
        index_type = np.float32 if kind == "f32" else np.float16
        index = add(1, PAGE // INDEX_BLOCK, index_dim, index_type) if index_dim else None
        return cls(keys, values, index, sections[-1].end_row)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """One layer's K/V, for all batch slots."""

    table: Any  # int32[slots, pages]: the row at which the layer's share of each begins, or -1
    format: PageFormat = field(metadata={"static": True})
    memory: Any = None  # uint32[rows, ROW_WORDS]. The pool lends it for the layer's call.

    @classmethod
    def apart(cls, format: PageFormat, slots: int, positions: int) -> "Pages":
        """In a memory of their own, one after another."""
        count = math.ceil(positions / PAGE)
        table = format.rows * jnp.arange(slots * count, dtype=jnp.int32).reshape(slots, count)
        return cls(table, format, jnp.zeros((slots * count * format.rows, ROW_WORDS), jnp.uint32))

    def within(self, memory: Any) -> "Pages":
        return replace(self, memory=memory)

    def page_at(self, slot: Array, position: Array, live: Array) -> Array:
        """-1 where not `live`."""
        return jnp.where(live, self.table[slot, position // PAGE], -1)

    def load_page_at(self, slot: Any, position: Array, mask: Any = True) -> Array:
        """Likewise in a kernel, where the table is a buffer. 0 where not `mask`."""
        return simt.load_one(self.table, slot, position >> PAGE.bit_length() - 1, mask=mask)


def with_own_pages[State](state: State) -> State:
    """Give each `Pages` in an empty state a memory of its own, for layers that are called without a pool."""

    def apart(node: Any) -> Any:
        if not isinstance(node, Pages):
            return node
        slots, count = node.table.shape
        return Pages.apart(node.format, slots, count * PAGE)

    return jax.tree.map(apart, state, is_leaf=lambda node: isinstance(node, Pages))
