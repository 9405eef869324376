"""A model in GGUF files: its configuration, its tensors, its tokenizer and its MTP layer."""

import logging
from collections.abc import Mapping

from strata_jax.checkpoint import architectures, companions, layout
from strata_jax.checkpoint.companions import GgufKind
from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer
from strata_jax.checkpoint.encoder_search import with_gguf_encoder
from strata_jax.checkpoint.fields import Fields
from strata_jax.checkpoint.gguf_config import config_from_gguf
from strata_jax.checkpoint.gguf_file import GgufFile, model_name, read_shards
from strata_jax.checkpoint.gguf_tensors import layer_of, normalise
from strata_jax.checkpoint.gguf_vocabulary import vocabulary_from_gguf
from strata_jax.checkpoint.keys import check_keys
from strata_jax.checkpoint.storage import Folder
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)

_TABLE = f"{layout.TABLE}.weight"
_NOT_LANGUAGE_MODELS = ("clip", "dflash", "dspark", "eagle3")  # architectures: picture encoders, and drafters


def open_gguf(
    folder: Folder, name: str, source: str, type: str | None, *, find_encoder: bool
) -> tuple[Checkpoint, DraftLayer | None]:
    """`source` is what messages call the file, and `type` is the user's --quantize."""
    if type:
        raise StrataError("--quantize applies to Hugging Face models; a GGUF keeps the types that it has")
    metadata, stored = read_shards(folder, name)
    _require_model(metadata, stored)
    architecture = architectures.by_gguf_name(metadata.text("general.architecture"))
    check_keys(metadata, architecture.name)
    if metadata.get(f"{architecture.name}.ple.layers") and _TABLE not in stored:
        stored |= _separate_table(folder, name, metadata)
    whole = GgufFile(metadata, stored)
    if any(tensor.startswith("mtp.") for tensor in stored):
        logger.info("the file's mtp.* tensors are not used, as it does not say how they are stored; --mtp takes a head")
        stored = {key: tensor for key, tensor in stored.items() if not key.startswith("mtp.")}
    config = config_from_gguf(architecture, metadata, stored)
    tensors = normalise(stored, config)
    trunk = {key: tensor for key, tensor in tensors.items() if layer_of(key) < config.layers}
    checkpoint = Checkpoint(
        name=model_name(name),
        config=config,
        tensors=layout.checked_trunk(trunk, config),
        vocabulary=vocabulary_from_gguf(metadata, config.vocab, architecture.reply.end_tokens),
        sampling=_sampling(metadata.under("general.sampling.")),
        stored=whole,
    )
    if find_encoder:
        checkpoint = with_gguf_encoder(checkpoint, folder, name, source)
    return checkpoint, draft_layer(metadata, tensors, config, source)


def draft_layer(metadata: Fields, tensors: Mapping[str, Tensor], config: ModelConfig, source: str) -> DraftLayer | None:
    """The block after the trunk's last, if there is one."""
    prefix = f"blk.{config.layers}."
    block = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    ratios = metadata.get(f"{config.architecture}.attention.compress_ratios")
    # Ratios that are all 0 say nothing about any layer.
    dense = isinstance(ratios, list) and any(ratios) and ratios[config.layers : config.layers + 1] == [0]
    return DraftLayer(block, source, dense=dense) if block else None


def _sampling(keys: Fields) -> dict[str, float]:
    sampling = keys.numbers(temperature="temp", top_p="top_p", top_k="top_k", min_p="min_p")
    if keys.get("penalty_last_n") != 0:  # which turns the penalty off
        sampling |= keys.numbers(repetition_penalty="penalty_repeat")
    return sampling


def _require_model(metadata: Fields, stored: Mapping[str, Tensor]) -> None:
    """The converter also writes parts of a model."""
    if metadata.get("general.architecture") == "clip":
        raise StrataError("this is a picture encoder, not a language model; pass it with --mmproj")
    if metadata.get("general.type", "model") != "model":
        raise StrataError(f"this is not a language model: its general.type is {metadata.get('general.type')!r:.80}")
    if not stored:
        raise StrataError("this file holds no tensors, only settings or a vocabulary")
    kind = kind_of(metadata, stored)
    if kind is GgufKind.DRAFT_HEAD:
        raise StrataError("this is a draft head, not a model; pass it with --mtp")
    if kind is GgufKind.TABLE:
        raise StrataError("this is an n-gram table, not a model; name the model's file, and keep this one beside it")


def kind_of(metadata: Fields, stored: Mapping[str, Tensor]) -> GgufKind:
    if metadata.get("general.type", "model") != "model" or metadata.get("general.architecture") in _NOT_LANGUAGE_MODELS:
        return GgufKind.OTHER
    if any("blk.0." in name for name in stored):
        return GgufKind.MODEL
    if any("nextn." in name or name.startswith("mtp.") for name in stored):
        return GgufKind.DRAFT_HEAD
    return GgufKind.TABLE if _TABLE in stored else GgufKind.OTHER


def _separate_table(folder: Folder, model: str, metadata: Fields) -> dict[str, Tensor]:
    """The n-gram table from a file of its own."""
    candidates = companions.tables_for(model, folder.names())
    if not candidates:
        raise StrataError(
            f"tensor {layout.TABLE} is missing; if the n-gram table has a file of its own,"
            " put that, or a link to it, beside the model as ple-NAME.gguf"
        )
    if len(candidates) > 1:
        raise StrataError(f"its n-gram table could be any of {', '.join(candidates)}; keep only one beside it")
    [name] = candidates
    try:
        table = read_shards(folder, name)
        if _TABLE not in table.tensors or not all(tensor.startswith(layout.TABLE) for tensor in table.tensors):
            raise StrataError(f"it should hold the tensor {layout.TABLE} alone")
        for key, value in table.metadata.values.items():
            if ".ple." in key and metadata.get(key, value) != value:
                raise StrataError(f"it was made for another model: its {key} differs")
    except StrataError as error:
        raise StrataError(f"n-gram table {name}: {error}") from error
    logger.info("n-gram table from %s", name)
    return table.tensors
