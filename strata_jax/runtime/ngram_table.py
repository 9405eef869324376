"""The host's side of the embedding: the tokens that each row reads, and their rows of an n-gram table on disk."""

from collections.abc import Sequence

import numpy as np

from strata_jax.checkpoint import NgramConfig, Tensor
from strata_jax.errors import StrataError
from strata_jax.model.ngram import table_rows_on_host


class NgramReader:
    def __init__(self, config: NgramConfig | None, disk_table: Tensor | None) -> None:
        """A model may have no table, or one that the device reads by itself."""
        self._config, self._table = config, disk_table
        self.lookback = config.size if config else 1
        self.failure: StrataError | None = None  # once its file has changed or cannot be read
        self.on_disk = disk_table is not None

    @property
    def row_shape(self) -> tuple[int, int]:
        """Of what one token reads: heads, and bytes of each."""
        assert self._config is not None and self._table is not None
        return len(self._config.head_sizes), self._table.row_bytes

    def recent(self, tokens: Sequence[int], start: int, rows: int) -> np.ndarray:
        """int32[rows, lookback]: the token at each position from `start` and then those before it, padded with -1."""
        before = self.lookback - 1
        padded = np.full(before + rows, -1, np.int32)
        known = tokens[max(0, start - before) : start + rows]
        padded[max(0, before - start) :][: len(known)] = known
        return padded[before + np.arange(rows)[:, None] - np.arange(self.lookback)]

    def gather(self, recent: np.ndarray) -> np.ndarray | None:
        """uint8[rows, *row_shape], if the table is on disk."""
        if self._config is None or self._table is None:
            return None
        try:
            return self._table.take(table_rows_on_host(recent, self._config))
        except StrataError as error:
            self.failure = StrataError(*error.args)
            raise
