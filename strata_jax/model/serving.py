"""The modules that the engine runs for a checkpoint with an adapter, or for a model that was edited in Python."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from pallas_kernels.weights import FORMATS, PLAIN, Layout, pack, rearrange, unpack
from strata_jax.checkpoint import Checkpoint
from strata_jax.checkpoint.contents import LowRank
from strata_jax.errors import StrataError
from strata_jax.model import lora
from strata_jax.model.decoder import Decoder
from strata_jax.model.encoder import Encoder, PatchAttention
from strata_jax.model.linear import Block, Linear, RoutedExperts
from strata_jax.model.mixers import DeltaNet
from strata_jax.model.model import Model
from strata_jax.model.weights import InMemory, Source


@dataclass(frozen=True, eq=False, kw_only=True)
class EditedCheckpoint(Checkpoint):
    """Its trunk and encoder are `model`'s. The tokenizer, the draft head and the n-gram table are still the files'."""

    model: Model
    fitting: dict[tuple[Any, ...], bool] = field(default_factory=dict)  # the planner asks `_fits` many times

    @classmethod
    def of(cls, checkpoint: Checkpoint, model: Model) -> "EditedCheckpoint":
        config = checkpoint.config
        _refuse_own_call(model, Model, "the embedding, the layers and the head")
        if model.encoder is None:
            checkpoint = dataclasses.replace(
                checkpoint, encoder=None, why_no_encoder="the served module has no encoder"
            )
        elif checkpoint.encoder is not None:
            _refuse_own_call(model.encoder, Encoder, "the patch embedding, the blocks and the merger")
        if model.config != config or [isinstance(each.mixer, DeltaNet) for each in model.layers] != [*config.recurrent]:
            raise StrataError(
                f"the engine plans from the file, so the model must keep the file's settings and its {config.layers} "
                "layers, with attention and DeltaNet in their places"
            )
        return cls(
            **{each.name: getattr(checkpoint, each.name) for each in dataclasses.fields(Checkpoint)}, model=model
        )


def _refuse_own_call(module: nnx.Module, base: type, parts: str) -> None:
    if type(module).__call__ is not base.__call__:
        raise StrataError(
            f"the engine calls {parts}, so it would ignore {type(module).__name__}.__call__; "
            "make the change in one of those"
        )


def engine_decoder(
    checkpoint: Checkpoint, source: Source, layers: range, device: Callable[[], Any], *, cached: bool, table: Any
) -> Decoder:
    """`Decoder`, with the checkpoint's adapter or edits. Only edits need the `device`, which a plan may assume."""
    decoder = Decoder(checkpoint.config, source, layers, cached=cached, table=table)
    if isinstance(checkpoint, EditedCheckpoint):
        _take_over(decoder, layers, _Conversion(checkpoint, source, device(), cached))
    attach_pending(decoder, checkpoint, layers.start)
    return decoder


def engine_encoder(checkpoint: Checkpoint, source: Source) -> Encoder:
    """`Encoder`, with the checkpoint's adapter or edits. `source` gives the arithmetic; its tensors are not used."""
    assert checkpoint.encoder is not None
    if isinstance(checkpoint, EditedCheckpoint):
        return _Conversion(checkpoint, source, device=None, cached=False)(checkpoint.model.encoder)
    encoder = Encoder(checkpoint.encoder.config, dataclasses.replace(source, tensors=checkpoint.encoder.tensors))
    attach_pending(encoder, checkpoint)
    return encoder


def attach_pending(module: Decoder | Encoder, checkpoint: Checkpoint, first_layer: int = 0) -> None:
    """Put the checkpoint's adapter, if it has one, on a module that has yet to be loaded."""
    if checkpoint.adapter:
        pending = {name: LowRank(InMemory.of(a), InMemory.of(b), s) for name, (a, b, s) in checkpoint.adapter.items()}
        lora.attach(module, pending, first_layer)


def _take_over(decoder: Decoder, layers: range, convert: "_Conversion") -> None:
    model = convert.checkpoint.model
    for place, number in enumerate(layers):
        layer = convert(model.layers[number])
        layer.ffn.cache_layer = decoder.layers[place].ffn.cache_layer
        decoder.layers[place] = layer
    if decoder.embedding is not None:
        embedding = convert(model.embedding, on_host=convert.source.host_matrix is not None)
        embedding.table = decoder.embedding.table
        decoder.embedding = embedding
    if decoder.head is not None:
        decoder.head = convert(model.tied_head())


@dataclass(frozen=True)
class _Conversion:
    """Copies a module into the engine's arithmetic, with pending leaves."""

    checkpoint: EditedCheckpoint
    source: Source
    device: Any
    cached: bool

    def __call__(self, original: Any, *, on_host: bool = False) -> Any:
        copy = nnx.clone(original)
        for _, module in nnx.iter_modules(copy):
            if isinstance(module, Block | Linear):
                module.implementation = self.source.implementation
                module.differentiable = False
            if isinstance(module, Block):
                module.for_cpu = self.source.for_cpu
            if isinstance(module, PatchAttention):
                module.implementation = self.source.implementation
            if isinstance(module, Linear):
                held: tuple[Layout, ...] = (module.layout,)
                (module.layout,) = wanted = self._layouts(module.data, held, (module.file_type,))
                module.weight.set_value(self._pending(module.data, held, wanted, on_host))
            elif isinstance(module, RoutedExperts):
                held = module.layouts
                module.layouts = self._layouts(module.data, held, module.file_types)
                module.weight.set_value(self._pending(module.data, held, module.layouts, self.cached))
        return jax.tree.map(lambda leaf: InMemory.of(leaf) if isinstance(leaf, Array | np.ndarray) else leaf, copy)

    def _layouts(self, data: Array, held: tuple[Layout, ...], file_types: tuple[str, ...]) -> Any:
        """Float32 values go back to the file's 16-bit type only if that loses nothing."""
        if self.source.widen:
            types = (PLAIN,) * len(held)
        elif held[0].type != PLAIN:
            types = tuple(layout.type for layout in held)
        else:
            types = tuple(each if self._fits(data, each) else "F32" for each in file_types)
        return tuple(
            dataclasses.replace(layout, type=each, in_lanes=self.source.for_cpu)
            for layout, each in zip(held, types, strict=True)
        )

    def _fits(self, data: Array, type_name: str) -> bool:
        known, key = self.checkpoint.fitting, (id(data), type_name)
        if key not in known:
            dtype = FORMATS[type_name].float_type
            known[key] = dtype is not None and bool((data.astype(dtype) == data).all())
        return known[key]

    def _pending(self, data: Array, held: tuple[Layout, ...], wanted: tuple[Layout, ...], on_host: bool) -> Any:
        is_matrix = len(held) == 1
        shape = held[0].shape if is_matrix else (len(data), sum(each.words for each in held))
        dtype = np.dtype(np.float32 if held[0].type == PLAIN else np.uint32)
        if (data.shape, data.dtype) != (shape, dtype):
            raise StrataError(
                f"a weight is {data.dtype}{list(data.shape)}, but its layout calls for {dtype}{list(shape)}"
            )
        if held == wanted:
            # Training changes no quantised weight, so the engine can read the model's own.
            shared = dtype == np.uint32 and not on_host and isinstance(data, Array) and data.devices() == {self.device}
            return InMemory(shape, dtype, (), wanted, on_host, array=data, shared=shared)
        shape = wanted[0].shape if is_matrix else (len(data), sum(each.words for each in wanted))
        convert = functools.partial(_matrix if is_matrix else _experts, held=held, wanted=wanted)
        return InMemory(shape, self.source.word_type, (), wanted, on_host, array=data, convert=convert)


@functools.partial(jax.jit, static_argnames=("held", "wanted"))
def _matrix(data: Array, held: tuple[Layout], wanted: tuple[Layout]) -> Array:
    (old,), (new,) = held, wanted
    if old.type == new.type != PLAIN:
        return rearrange(data, old, new)
    values = unpack(data, old)[: old.rows]
    if new.type == PLAIN:
        return values
    raw = lax.bitcast_convert_type(values.astype(new.format.float_type), jnp.uint8)
    return pack(raw.reshape(new.rows, -1), new)


@functools.partial(jax.jit, static_argnames=("held", "wanted"))
def _experts(data: Array, held: tuple[Layout, ...], wanted: tuple[Layout, ...]) -> Array:
    def one(words: Array) -> Array:
        parts = zip(jnp.split(words, np.cumsum([each.words for each in held])[:-1]), held, wanted, strict=True)
        return jnp.concatenate([_matrix(part.reshape(old.shape), (old,), (new,)).ravel() for part, old, new in parts])

    return lax.map(one, data)
