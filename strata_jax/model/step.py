"""What every layer needs to know about the rows of one pass."""

from typing import NamedTuple

from jax import Array

from pallas_kernels.attention import INDEX_BLOCK, rope_turns
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import ModelConfig


class Step(NamedTuple):
    rows: Rows
    turns: Array  # RoPE at each row's position
    block_turns: Array | None  # and at the start of the index block that it would complete
    ngram_rows: Array | None  # uint8[rows, heads, row bytes], from the n-gram table

    @classmethod
    def of(cls, config: ModelConfig, rows: Rows, ngram_rows: Array | None = None) -> "Step":
        heads = config.attention

        def turns(position: Array) -> Array:
            unit = rope_turns(position, heads.rope_dims, heads.rope_base, heads.rope_divisors)
            return unit if heads.rope_magnitude == 1 else unit * heads.rope_magnitude

        block_turns = turns(rows.position - (INDEX_BLOCK - 1)) if config.indexer else None
        return cls(rows, turns(rows.position), block_turns, ngram_rows)
