"""The picture encoder: a vision transformer that turns each 32 x 32 pixels into one row for the decoder.

The attributes have transformers' names. A picture's size is an input, so one program serves all that are padded alike.
"""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from pallas_kernels import differentiable
from pallas_kernels.attention import rope_turns
from pallas_kernels.attention.heads import shape_heads
from pallas_kernels.matmul import to_half
from pallas_kernels.residual import rms
from strata_jax.checkpoint import EncoderConfig
from strata_jax.checkpoint.encoder_layout import COLOURS, FRAMES, MERGE, PATCH, PATCH_EMBEDDING
from strata_jax.errors import StrataError
from strata_jax.model.linear import Linear, Projection, value_of
from strata_jax.model.points import NO_POINTS, Points, Tap
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.weights import Source

TOKEN_SIDE = MERGE * PATCH  # in pixels


class Patches(NamedTuple):
    """A picture as the encoder takes it. Tokens run row by row, and so do the four patches of each."""

    values: Any  # [patches, colours x 16 x 16], from 0 to 255
    rows: Any  # int32[]: of tokens
    columns: Any

    @classmethod
    def of(cls, pixels: Any, tokens: int | None = None) -> "Patches":
        """From [height, width, 3], padded to so many `tokens`. NumPy arrays stay in NumPy."""
        shape = list(pixels.shape)
        if len(shape) != 3 or shape[2] != COLOURS or not pixels.size or shape[0] % TOKEN_SIDE or shape[1] % TOKEN_SIDE:
            raise StrataError(f"a picture's pixels are [height, width, 3] with sides in {TOKEN_SIDE}s, not {shape}")
        rows, columns = shape[0] // TOKEN_SIDE, shape[1] // TOKEN_SIDE
        cut = pixels.reshape(rows, MERGE, PATCH, columns, MERGE, PATCH, COLOURS)
        values = cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, COLOURS * PATCH**2)
        if tokens is not None:
            values = values.__array_namespace__().pad(values, ((0, MERGE**2 * tokens - len(values)), (0, 0)))
        return cls(values, np.int32(rows), np.int32(columns))


class Grid(NamedTuple):
    """What every block needs to know about a picture's patches."""

    turns: Array  # float32[patches, 2, head_dim / 2]: RoPE by the row, and then by the column
    live: Array  # bool[patches]; False for padding


class Affine(Linear):
    """`x @ W.T + bias`. Where the decoder runs kernels, the operands are float16 as theirs are."""

    def __init__(self, source: Source, name: str) -> None:
        super().__init__(source, name)
        self.bias = nnx.Param(source.vector(f"{name}.bias"))

    @checks_shapes
    def __call__(self, x: Annotated[Array, "rows in"]) -> Annotated[Array, "rows out"]:
        if self.implementation == "reference":
            return differentiable.product(x, self.matrix) + value_of(self.bias)
        # XLA's product, since the kernel takes no rows of 4,304 values.
        operands = to_half(x), to_half(self.values())
        return jnp.einsum("rk,nk->rn", *operands, preferred_element_type=jnp.float32) + value_of(self.bias)


class LayerNorm(nnx.Module):
    def __init__(self, config: EncoderConfig, source: Source, name: str) -> None:
        self.eps = config.eps
        self.weight = nnx.Param(source.vector(name))
        self.bias = nnx.Param(source.vector(f"{name}.bias"))

    def __call__(self, x: Array) -> Array:
        normed = rms(x - x.mean(-1, keepdims=True), self.eps)
        return normed * value_of(self.weight) + value_of(self.bias)


class PatchEmbedding(nnx.Module):
    def __init__(self, config: EncoderConfig, source: Source) -> None:
        self._config = config
        self.proj: Projection = Affine(source, PATCH_EMBEDDING)
        self.positions = nnx.Param(source.vector("v.position_embd"))

    def __call__(self, patches: Patches) -> tuple[Annotated[Array, "patches width"], Grid]:
        config, count = self._config, len(patches.values)
        token, within = jnp.divmod(jnp.arange(count), MERGE**2)
        live = token < patches.rows * patches.columns
        row = jnp.where(live, token // patches.columns * MERGE + within // MERGE, 0)
        column = token % patches.columns * MERGE + within % MERGE

        mean, std = (np.array(each, np.float32)[:, None, None] for each in (config.pixel_mean, config.pixel_std))
        scaled = (jnp.asarray(patches.values, jnp.float32).reshape(count, COLOURS, 1, -1) / 255 - mean) / std
        x = self.proj(jnp.repeat(scaled, FRAMES, axis=2).reshape(count, -1))  # a still picture is both frames

        table = value_of(self.positions).reshape(config.table_side, config.table_side, -1)
        for table_row, row_share in self._neighbours(row, MERGE * patches.rows):
            for table_column, column_share in self._neighbours(column, MERGE * patches.columns):
                x += table[table_row, table_column] * (row_share * column_share)[:, None]

        turns = [rope_turns(each, config.head_dim // 2, config.rope_base) for each in (row, column)]
        return x, Grid(jnp.concatenate(turns, -1), live)

    def _neighbours(self, place: Array, count: Array) -> list[tuple[Array, Array]]:
        """The two lines of the table between which each of `count` places lies, with their shares. Corners align."""
        last = self._config.table_side - 1
        before, remainder = jnp.divmod(place * last, count - 1)
        share = remainder / (count - 1)
        return [(before, 1 - share), (jnp.minimum(before + 1, last), share)]


class PatchAttention(nnx.Module):
    def __init__(self, config: EncoderConfig, source: Source) -> None:
        self.heads = config.heads
        self.implementation = source.implementation
        self.qkv: Projection = Affine(source, "attn_qkv")
        self.proj: Projection = Affine(source, "attn_out")

    def __call__(self, x: Array, grid: Grid) -> Array:
        queries, keys, values = jnp.unstack(self.qkv(x).reshape(len(x), 3, self.heads, -1), axis=1)
        inputs = [*(shape_heads(each, None, grid.turns, eps=0) for each in (queries, keys)), values]
        if self.implementation != "reference":
            inputs = [to_half(each) for each in inputs]
        return self.proj(differentiable.full_attention(*inputs, live=grid.live).reshape(x.shape))


class PatchFeedForward(nnx.Module):
    def __init__(self, source: Source) -> None:
        self.linear_fc1: Projection = Affine(source, "ffn_up")
        self.linear_fc2: Projection = Affine(source, "ffn_down")

    def __call__(self, x: Array) -> Array:
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x), approximate=True))


class EncoderBlock(nnx.Module):
    def __init__(self, config: EncoderConfig, source: Source) -> None:
        self.norm1 = LayerNorm(config, source, "ln1")
        self.attn = PatchAttention(config, source)
        self.norm2 = LayerNorm(config, source, "ln2")
        self.mlp = PatchFeedForward(source)

    def __call__(self, x: Annotated[Array, "patches width"], grid: Grid, tap: Tap | None = None) -> Array:
        at = (tap or Tap(NO_POINTS)).visit
        x += at("attn.output", self.attn(at("attn.input", self.norm1(x)), grid))
        x += at("mlp.output", self.mlp(at("mlp.input", self.norm2(x))))
        return at("residual", x)


class Merger(nnx.Module):
    """Joins each token's four patches, and maps them to the decoder's width."""

    def __init__(self, config: EncoderConfig, source: Source) -> None:
        self.norm = LayerNorm(config, source, "v.post_ln")
        self.linear_fc1: Projection = Affine(source, "mm.0")
        self.linear_fc2: Projection = Affine(source, "mm.2")

    def __call__(self, x: Annotated[Array, "patches width"]) -> Annotated[Array, "tokens out_width"]:
        joined = self.norm(x).reshape(len(x) // MERGE**2, -1)
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(joined), approximate=False))


@jax.jit
def _call(part: Any, inputs: Any) -> Any:
    return part(inputs)


def _recomputed(block: EncoderBlock, x: Array, grid: Grid, points: Points) -> tuple[Array, dict[str, Array]]:
    """The backward pass keeps only the block's input."""

    @jax.checkpoint
    def apply(block: EncoderBlock, x: Array, grid: Grid) -> tuple[Array, dict[str, Array]]:
        tap = Tap(points)
        return block(x, grid, tap), tap.captured

    return apply(block, x, grid)


_traced_once = jax.jit(_recomputed, static_argnames="points")


class Encoder(nnx.Module):
    """`source` has the encoder's tensors. Each part can be called alone, so one program can serve all blocks."""

    def __init__(self, config: EncoderConfig, source: Source) -> None:
        self.config = config
        self.patch_embed = PatchEmbedding(config, source)
        self.blocks = nnx.List(EncoderBlock(config, source.at(f"v.blk.{i}.")) for i in range(config.blocks))
        self.merger = Merger(config, source)

    def __call__(self, patches: Patches, tap: Tap | None = None) -> Annotated[Array, "tokens out_width"]:
        """The rows after the picture's own mean nothing."""
        tap = tap or Tap(NO_POINTS)
        x, grid = _call(self.patch_embed, patches)
        x = tap.visit("embedding", x)
        for number, block in enumerate(self.blocks):
            prefix = f"blocks.{number}."
            own = tap.points.within(prefix)
            if own.hooks:  # traced at every call, since what they close over may have changed
                x, captured = jax.jit(functools.partial(_recomputed, points=own))(block, x, grid)
            else:
                x, captured = _traced_once(block, x, grid, points=own)
            tap.captured |= {prefix + name: value for name, value in captured.items()}
        return tap.visit("output", _call(self.merger, x))
