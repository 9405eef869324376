"""What every layer needs to know about the rows of one pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import rope_turns
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import ModelConfig
from strata_jax.model.picture_rows import Rotary
from strata_jax.model.points import Tap


def _by_pair(positions: Array, pairs: int, sections: tuple[int, ...]) -> Array:
    """int32[rows, 3] to int32[rows, pairs]. Pair j takes axis j mod 3 while that has pairs left, and then time."""
    turn, axis = np.divmod(np.arange(pairs), 3)
    axis = np.where(turn < np.array(sections)[axis], axis, 0)
    time, row, column = jnp.split(positions, 3, axis=1)
    return jnp.where(axis == 1, row, jnp.where(axis == 2, column, time))


class Step(NamedTuple):
    rows: Rows
    turns: Array  # RoPE at each row's position
    block_turns: Array | None  # and at the start of the index block that it would complete
    ngram_rows: Array | None  # uint8[rows, heads, row bytes], from the n-gram table
    tap: Tap | None = None  # only inside a layer that is hooked or captured
    routed: Rows | None = None  # `rows`, with those dead whose experts nobody needs

    @classmethod
    def of(
        cls, config: ModelConfig, rows: Rows, ngram_rows: Array | None = None, rotary: Rotary | None = None
    ) -> "Step":
        """Without `rotary`, a row's rotary position is its index."""
        heads = config.attention

        def turns(position: Array) -> Array:
            if rotary is not None:
                position = _by_pair(position, heads.rope_dims // 2, heads.rope_sections)
            unit = rope_turns(position, heads.rope_dims, heads.rope_base, heads.rope_divisors)
            return unit if heads.rope_magnitude == 1 else unit * heads.rope_magnitude

        own, block = rotary or Rotary.of(rows.position, lambda index: index)
        return cls(rows, turns(own), turns(block) if config.indexer else None, ngram_rows)

    def wants(self, point: str) -> bool:
        return self.tap is not None and point in self.tap.wanted

    def changes(self, point: str) -> bool:
        return self.tap is not None and point in self.tap.hooks

    def at(self, point: str, value: Array) -> Array:
        """Pass a value through one of the layer's named points."""
        return value if self.tap is None else self.tap.visit(point, value, self.rows)

    def by_sequence(self, function: Callable[..., Array], *arrays: Any) -> Array:
        """Apply a function of one whole sequence. Without caches, the slots are such sequences, all of one length."""
        count = len(self.rows.count)
        result = jax.vmap(function)(*jax.tree.map(lambda each: each.reshape(count, -1, *each.shape[1:]), arrays))
        return result.reshape(-1, *result.shape[2:])
