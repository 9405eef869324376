"""The whole model as a function from token ids and pictures to logits."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from pallas_kernels.rows import Rows
from strata_jax.checkpoint import Checkpoint, NgramConfig, Tensor
from strata_jax.checkpoint.adapter import write_adapter
from strata_jax.checkpoint.gguf_writer import SAVED_MODEL, encoder_path, saved_files, unedited_file, write_ggufs
from strata_jax.errors import StrataError
from strata_jax.files import check_output
from strata_jax.model import lora, saving
from strata_jax.model.decoder import Decoder, Embedding, Head
from strata_jax.model.encoder import Encoder
from strata_jax.model.meshes import over_mesh
from strata_jax.model.ngram import table_rows_on_host
from strata_jax.model.points import Hook, Points, checked_result
from strata_jax.model.residual import Residual
from strata_jax.model.seeing import Seen, pixels_of, see
from strata_jax.model.step import Step
from strata_jax.model.weights import Source
from strata_jax.model.whole_sequences import run_layers

FLOAT_PARAMS = nnx.All(nnx.Param, lambda _, param: jnp.issubdtype(param.dtype, jnp.floating))
_SAVED_TYPES = {"none": None, "q8_0": "Q8_0"}


@dataclass(frozen=True)
class Origin:
    """The files that a model came from. It is static, and equal for two loads, which so share compiled programs."""

    name: str
    quantize: str
    mmproj: str | None
    table: Tensor | None = field(repr=False)  # the n-gram table, which stays in its file
    checkpoint: Checkpoint = field(compare=False, repr=False)
    template: Any = field(compare=False, repr=False)  # this and the next make their object when first called
    tokenizer: Any = field(compare=False, repr=False)


class Model(Decoder):
    """The engine's decoder over whole sequences, without caches. `strata_jax.load_model` makes one.

    Where the file ties the output matrix to the embedding, `head.output` is None, so that the two train as one.
    """

    def __init__(self, origin: Origin, source: Source) -> None:
        super().__init__(origin.checkpoint.config, source)
        self.config = origin.checkpoint.config
        self.origin = origin
        stored = origin.checkpoint.encoder
        self.encoder: Encoder | None = nnx.data(
            Encoder(stored.config, dataclasses.replace(source, tensors=stored.tensors)) if stored else None
        )
        if "output" not in source:
            assert self.head is not None
            self.head.output = None

    @property
    def tokenizer(self) -> Any:
        return self.origin.tokenizer()

    @property
    def template(self) -> Any:
        """The chat template. Its `prompt(messages)` gives ids and pictures, as this model takes them."""
        return self.origin.template()

    def __call__(
        self,
        ids: Annotated[Array, "*batch length"],
        *,
        pictures: Sequence[Any] = (),
        hooks: Mapping[str, Hook] | None = None,
        capture: Iterable[str] | None = None,
    ) -> Any:
        """The logits float32[*batch, length, vocab]; with `capture`, those and the arrays at the named points.

        A hook takes and returns such an array: float32[*batch, length, ..., width]. points.py lists the names.
        `pictures` fill the runs of pad tokens in order. Each is a `Picture`, or pixels [height, width, 3] from 0 to
        255. A `Prompt` may stand for `ids` and `pictures` together.
        """
        if hasattr(ids, "pictures") and not pictures:
            prompt: Any = ids
            ids, pictures = prompt.ids, [placed.picture for placed in prompt.pictures]
        ids = _checked_ids(ids, self.config.vocab)
        if pixels := pixels_of(pictures):
            logits, captured = self._with_pictures(ids, pixels, hooks, capture)
        else:
            logits, captured = over_mesh(_forward, self, ids, Points.of(self.config, hooks, capture))
        return logits if capture is None else (logits, captured)

    def _with_pictures(
        self, ids: Array, pixels: list[Any], hooks: Mapping[str, Hook] | None, capture: Iterable[str] | None
    ) -> tuple[Array, dict[str, Any]]:
        checkpoint = self.origin.checkpoint
        if checkpoint.encoder is None or self.encoder is None:
            cause = "its encoder was removed" if checkpoint.encoder else checkpoint.why_no_encoder
            raise StrataError(f"this model cannot see, as {cause}")
        if jax.typeof(ids).sharding.mesh.explicit_axes:
            raise StrataError("pictures cannot be read on a mesh with explicit axes; use one device")
        points = Points.of(self.config, hooks, capture, self.encoder.config)
        seen, in_encoder = see(self.encoder, ids, pixels, checkpoint.encoder.tokens.pad, points)
        logits, captured = _forward(self, ids, points, seen)
        return logits, in_encoder | captured

    def tied_head(self) -> Head:
        """The head, with the embedding as its output matrix if it has none of its own."""
        assert self.head is not None and self.embedding is not None
        if self.head.output is not None:
            return self.head
        head = nnx.clone(self.head)
        head.output = self.embedding.tokens
        return head

    def unembed(self, residual: Array) -> Annotated[Array, "*batch vocab"]:
        """The logits that the last norm and the output matrix make of any `layers.N.residual`: the logit lens."""
        config = self.config
        row = (config.streams, config.width) if config.hyper else (config.width,)
        if residual.shape[-len(row) :] != row:
            raise StrataError(f"a residual's shape ends in {list(row)}, and this one is {list(residual.shape)}")
        streams = jnp.asarray(residual, jnp.float32).reshape(-1, config.streams, config.width)
        return _logits(self.tied_head(), Residual(streams)).reshape(*residual.shape[: -len(row)], -1)

    def add_lora(
        self, targets: str | Iterable[str], *, rank: int = 8, alpha: float | None = None, seed: int = 0
    ) -> list[str]:
        """Wrap dense matrices in adapters, in place. Their factors are `nnx.LoRAParam`s.

        Args:
            targets: ends of paths, with shell wildcards: "q_proj", "ffn.*_proj" or "layers.3.mixer.o_proj". Only
                those that begin with "encoder." reach the picture encoder, as "encoder.*.qkv" does.
            rank: of each adapter.
            alpha: an adapter's output is multiplied by `alpha / rank`. Default: the rank.
            seed: of the first factors.

        Returns:
            The paths of the matrices.
        """
        return lora.add_adapters(self, targets, rank, rank if alpha is None else alpha, seed)

    def save_lora(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapters as PEFT does, for `lora=`, `--lora` and PEFT itself. Other edits are not saved."""
        adapter = lora.adapters_of(self)
        if not adapter:
            raise StrataError("this model has no adapters to save; add_lora makes some")
        write_adapter(folder, self.origin.checkpoint, adapter, self.origin.name)

    def merge_lora(self) -> list[str]:
        """Add each adapter to its matrix, which becomes float32, and remove it. Returns the matrices' paths."""
        return lora.merge_adapters(self)

    def save(self, path: str | os.PathLike[str], *, quantize: str = "none") -> None:
        """Write the model as one GGUF, with its adapters merged. Untouched tensors keep their bytes.

        A picture encoder goes beside it, as mmproj-NAME.gguf.

        Args:
            path: a new file, or one that `save` wrote. It appears whole or not at all.
            quantize: none or q8_0; what an edited matrix becomes if its own type cannot hold it. With none, F32.
        """
        if quantize not in _SAVED_TYPES:
            raise StrataError(f"quantize is {quantize!r}; the choices are {', '.join(_SAVED_TYPES)}")
        check_output(path, SAVED_MODEL)
        checkpoint = dataclasses.replace(self.origin.checkpoint, vocabulary=self.tokenizer.gguf_vocabulary())
        if self.encoder is None:
            checkpoint = dataclasses.replace(checkpoint, encoder=None)
        else:
            check_output(encoder_path(path), SAVED_MODEL)
        if self.config != checkpoint.config:
            raise StrataError("cannot save this model: its config is no longer that of its files")
        unedited = unedited_file(checkpoint)
        unloaded = Model(dataclasses.replace(self.origin, checkpoint=checkpoint), Source(checkpoint.tensors))
        edited = saving.edited_tensors(self, unloaded, checkpoint, _SAVED_TYPES[quantize])
        write_ggufs(saved_files(path, unedited, checkpoint, edited))


def _forward(model: Model, ids: Array, points: Points, seen: Seen | None = None) -> tuple[Array, dict[str, Array]]:
    def by_position(rows: Array) -> Array:
        return rows.reshape(*ids.shape, *rows.shape[1:])

    def on_rows(name: str, hook: Hook) -> Hook:
        return lambda rows: checked_result(name, hook(by_position(rows)), by_position(rows)).reshape(rows.shape)

    points = Points(tuple((name, on_rows(name, hook)) for name, hook in points.hooks), points.capture)
    residual, step = _embed(model.embedding, ids.reshape(-1, ids.shape[-1]), seen, table=model.origin.table)
    residual, captured = run_layers(model.layers, residual, step, points)
    return jax.tree.map(by_position, (_logits(model.tied_head(), residual), captured))


def _checked_ids(ids: Any, vocab: int) -> Any:
    try:
        ids = ids if isinstance(ids, Array) else np.asarray(ids)
    except ValueError as error:
        raise StrataError("the sequences of ids differ in length; pad the shorter ones at their ends") from error
    if not ids.ndim or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise StrataError(f"ids must be integers [batch, length], not {ids.dtype}{list(ids.shape)}")
    if not isinstance(ids, jax.core.Tracer):
        for extreme in (int(ids.min()), int(ids.max())):  # other hosts may hold some of the ids
            if not 0 <= extreme < vocab:
                raise StrataError(f"the id {extreme} is outside the vocabulary, 0 to {vocab - 1}")
    return ids.astype(np.int32)


def _read_table(table: Tensor, config: NgramConfig, recent: Array) -> Array:
    def gather(recent: Array) -> np.ndarray:
        return table.take(table_rows_on_host(np.asarray(recent), config))

    result = jax.ShapeDtypeStruct((len(recent), len(config.head_sizes), table.row_bytes), jnp.uint8)
    return jax.pure_callback(gather, result, recent, vmap_method="sequential")


@functools.partial(jax.jit, static_argnames="table")
def _embed(embedding: Embedding, ids: Array, seen: Seen | None, table: Tensor | None) -> tuple[Residual, Step]:
    """The sequences' rows lie one after another, with a slot for each sequence."""
    (count, length), ngram = ids.shape, embedding.config.ngram
    zeros = jnp.zeros(count, jnp.int32)
    rows = Rows.of(math.prod(ids.shape), length * jnp.arange(count), zeros + length, zeros, zeros, chunk=True)
    earlier = [jnp.pad(ids, ((0, 0), (back, 0)), constant_values=-1) for back in range(ngram.size if ngram else 1)]
    recent = jnp.stack([each[:, :length].reshape(-1) for each in earlier], 1)
    ngram_rows = _read_table(table, ngram, recent) if table and ngram else None
    known = ((ids >= 0) & (ids < embedding.config.vocab)).reshape(-1, 1, 1)  # traced ids cannot be refused
    if seen is None:
        residual, step = embedding(recent, rows, ngram_rows)
    else:
        residual, step = embedding(recent, rows, ngram_rows, seen.rotary, seen.given)
        known &= seen.fits
    return Residual(jnp.where(known, residual.streams, jnp.nan)), step


@jax.jit
def _logits(head: Head, residual: Residual) -> Any:
    return head(residual)[1]
