"""The hashed n-gram table: which rows a token reads, and how they enter the residual."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from pallas_kernels.invariance import invariant
from pallas_kernels.ngram_gate import GateNorms, gate_ngram
from pallas_kernels.rows import TILE, back_in_a_sequence, by_tile, fenced, look_back, remember, tap_distances
from pallas_kernels.weights import dequantize_blocks
from strata_jax.checkpoint import ModelConfig, NgramConfig
from strata_jax.errors import StrataError
from strata_jax.model.linear import Block, Linear, Projection, value_of
from strata_jax.model.mixers import StateShape
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.step import Step
from strata_jax.model.weights import Source


def table_rows_on_host(recent: np.ndarray, config: NgramConfig) -> np.ndarray:
    """int32[rows, heads] from int32[rows, size]: each token and then those before it, -1 where there is none."""
    before = recent[:, 1:]
    cut = np.logical_or.accumulate((before < 0) | (before == config.reset_token), 1)
    tokens = np.concatenate([recent[:, :1], np.where(cut, config.reset_token, before)], 1).astype(np.uint64)
    hashes = np.bitwise_xor.accumulate(tokens * np.array(config.multipliers, np.uint64), 1)[:, 1:]
    sizes = np.array(config.head_sizes, np.uint64).reshape(config.size - 1, -1)
    rows = (hashes[:, :, None] % sizes).reshape(len(recent), -1)
    return rows.astype(np.int32) + np.array(config.head_offsets, np.int32)


def table_rows(recent: Array, config: NgramConfig) -> Array:
    """`table_rows_on_host` on a device. The hash needs 64 bits and JAX has 32, so products are kept as eight bytes."""
    sizes = np.array(config.head_sizes, np.uint32).reshape(config.size - 1, -1)
    digits: list[Any] = [0] * 8
    cut, rows = jnp.zeros((len(recent), 1), bool), []
    for back, multiplier in enumerate(config.multipliers):
        token = recent[:, back, None]
        if back:
            cut = cut | (token < 0) | (token == config.reset_token)
        token = jnp.where(cut, config.reset_token, token).astype(np.uint32)
        carry: Any = 0
        for i in range(8):
            carry = (carry >> 8) + token * (multiplier >> 8 * i & 255)
            digits[i] = digits[i] ^ carry & 255
        if back:
            remainder: Any = 0
            for digit in reversed(digits):
                remainder = (((remainder << 4) + (digit >> 4)) % sizes[back - 1] * 16 + (digit & 15)) % sizes[back - 1]
            rows.append(remainder)
    return jnp.concatenate(rows, 1).astype(np.int32) + np.array(config.head_offsets, np.int32)


class NgramEmbedding(Block):
    """Adds the table's rows to the residual, gated by how well they agree with it."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        assert config.ngram is not None
        super().__init__(config, source)
        self.ngram = config.ngram
        self.table_type = source.tensors["per_layer_token_embd"].type
        self.key_proj: Projection = Linear(source, "ple_key")
        self.value_proj: Projection = Linear(source, "ple_value")
        self.key_norm = nnx.Param(source.vector("ple_norm_key"))
        self.query_norm = nnx.Param(source.vector("ple_norm_query"))
        self.conv_norm = nnx.Param(source.vector("ple_norm_conv"))
        self.conv = nnx.Param(source.vector("ple_conv1d"))

    def empty_state(self, shape: StateShape) -> Array:
        cells = (self.ngram.conv_taps - 1) * self.ngram.size + TILE
        return jnp.zeros((shape.slots, cells, self.config.streams * self.config.width), jnp.float32)

    def _gate(self, streams: Array, key: Array, value: Array) -> tuple[Array, Array]:
        norms = GateNorms(*map(value_of, (self.key_norm, self.query_norm, self.conv_norm)))
        return gate_ngram(streams, key, value, norms, self.config.eps, implementation=self.implementation)

    @checks_shapes
    def __call__(
        self, streams: Annotated[Array, "rows streams width"], ring: Array | None, step: Step
    ) -> tuple[Annotated[Array, "rows streams width"], Array | None]:
        """`ring` has what the convolution looks back at. Without one, the rows are whole sequences."""
        if step.ngram_rows is None:
            raise StrataError(
                "this model reads an n-gram table: give Decoder the `table`, or use strata_jax.load_model"
            )
        rows, taps = step.rows, self.ngram.conv_taps
        embedded = dequantize_blocks(step.ngram_rows.reshape(len(streams), -1), self.table_type)
        if self.ngram.table_scale != 1:
            embedded *= self.ngram.table_scale
        operands = streams, *self.project(embedded, self.key_proj, self.value_proj)
        as_chunk = rows.chunk and not self.for_cpu  # a CPU's own arithmetic takes a chunk by tile too
        in_one_piece = as_chunk or self.implementation != "reference"
        gated, normed = self._gate(*operands) if in_one_piece else by_tile(self._gate, *operands)

        def shifted(distance: int) -> Array:
            return step.by_sequence(lambda own: back_in_a_sequence(own, distance), normed)

        def join(streams: Array, gated: Array, earlier: list[Array]) -> Array:
            terms = [each * value_of(self.conv)[:, j] for j, each in enumerate(earlier)]
            return streams + gated + jax.nn.silu(sum(terms[1:], terms[0])).reshape(streams.shape)

        if ring is None:
            earlier = [*map(shifted, tap_distances(taps, stride=self.ngram.size)), normed]
        else:
            earlier = look_back(ring, normed, rows, taps, stride=self.ngram.size)
        if as_chunk:
            joined = fenced(join, streams, gated, earlier) if invariant.value else join(streams, gated, earlier)
        else:
            joined = by_tile(join, streams, gated, earlier)
        return joined, None if ring is None else remember(ring, normed, rows)
