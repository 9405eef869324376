"""LoRA adapters in PEFT's layout: a folder with adapter_config.json and adapter_model.safetensors.

PEFT's factors follow transformers' matrices. Ours may be parts of one of those, or have DeltaNet's heads in another
order, so both directions go through `hf_tensors.matrix_parts`.
"""

import json
import logging
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from strata_jax.checkpoint.contents import Checkpoint, LowRank
from strata_jax.checkpoint.encoder_layout import ENCODER_PREFIXES, PATCH_EMBEDDING, PATCH_SHAPE, transformers_name
from strata_jax.checkpoint.fields import Fields, read_json
from strata_jax.checkpoint.hf_tensors import Part, matrix_parts
from strata_jax.checkpoint.safetensors_file import read_safetensors
from strata_jax.checkpoint.storage import LocalFolder
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError
from strata_jax.files import FileKind, atomic_path, user_path

logger = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_CONFIG_KIND = FileKind("an adapter's settings", rb'.*"peft_type"')
_WEIGHTS_KIND = FileKind("a LoRA adapter", rb".{8}\{.*\.lora_A\.")
_FACTOR = re.compile(r"base_model\.model\.(.*)\.lora_([AB])\.weight")
_IN_PICTURE_ENCODER = re.compile(r"base_model\.model\.(?:model\.)?visual\.")
# Each of these makes an adapter more than `W x + scale * B A x`.
_OTHER_METHODS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "lora_bias",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)


def read_adapter(path: str | os.PathLike[str], checkpoint: Checkpoint) -> dict[str, LowRank]:
    """From the folder, or either file in it. The result's keys are those of `checkpoint.all_tensors`."""
    folder = user_path(path)
    folder = folder.parent if folder.name in (CONFIG, WEIGHTS) else folder
    try:
        if not (folder / CONFIG).is_file():
            raise StrataError(f"an adapter is a folder with {CONFIG} and {WEIGHTS}, and this is not one")
        return _read(folder, checkpoint)
    except (StrataError, OSError) as error:
        raise StrataError(f"the adapter {path}: {error}") from error


def _read(folder: Path, checkpoint: Checkpoint) -> dict[str, LowRank]:
    settings = read_json(folder / CONFIG)
    settings.only("peft_type", "LORA")
    settings.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # others change the base weights
    for key in _OTHER_METHODS:
        settings.only(key, False, [])

    modules: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, tensor in sorted(_usable_tensors(folder, checkpoint).items()):
        factor = _FACTOR.fullmatch(name)
        if factor is None or tensor.type == "I64":
            raise StrataError(f"tensor {name} is not a LoRA factor, and ignoring it would change the model's answers")
        values = tensor.values()
        is_convolution = values.ndim == 1 + len(PATCH_SHAPE)
        modules[factor[1]][factor[2]] = values.reshape(len(values), -1) if is_convolution else values

    known = _matrices(checkpoint)
    adapter: dict[str, LowRank] = {}
    for module, factors in modules.items():
        parts = known.get(re.sub(r"^model\.language_model\.|^(?=visual\.)", "model.", module))
        if parts is None:
            raise StrataError(f"it adapts {module}, which is not a dense matrix of this model")
        a, b = _checked_factors(module, factors, parts)
        scale = _scale(settings, module, len(a))
        adapter |= {part.name: LowRank(a.T[part.columns], b[part.rows].T.copy(), scale) for part in parts}
    return adapter


def _matrices(checkpoint: Checkpoint) -> dict[str, list[Part]]:
    """By transformers' name. The picture encoder's are each one of ours, in the same order."""
    matrices = matrix_parts(checkpoint.config, checkpoint.tensors)
    for name, tensor in checkpoint.encoder.tensors.items() if checkpoint.encoder else ():
        if len(tensor.shape) == 2 and name != "v.position_embd":
            matrices[transformers_name(name)] = [Part(name, *map(np.arange, tensor.shape))]
    return matrices


def _usable_tensors(folder: Path, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Training "all linear layers" also adapts the picture encoder, without which the rest still serves for text."""
    stored = read_safetensors(LocalFolder(folder), [WEIGHTS])
    pictures = set() if checkpoint.encoder else set(filter(_IN_PICTURE_ENCODER.match, stored))
    if len(pictures) == len(stored):
        raise StrataError(f"{WEIGHTS} holds no tensors" + (" but the picture encoder's" if pictures else ""))
    if pictures:
        message = "the adapter %s: no picture encoder is loaded, so its %d visual.* tensors are left out, such as %s"
        logger.warning(message, folder, len(pictures), min(pictures))
    return {name: tensor for name, tensor in stored.items() if name not in pictures}


def _checked_factors(
    module: str, factors: Mapping[str, np.ndarray], parts: list[Part]
) -> tuple[np.ndarray, np.ndarray]:
    if len(factors) < 2:
        raise StrataError(f"{module} has only one of lora_A and lora_B")
    a, b = factors["A"], factors["B"]
    rows, columns = sum(len(part.rows) for part in parts), len(parts[0].columns)
    if (a.shape, b.shape) != ((len(a), columns), (rows, len(a))):
        raise StrataError(
            f"the factors of {module} have shapes {list(b.shape)} and {list(a.shape)}, but the matrix is "
            f"[{rows}, {columns}]; it was made for another model"
        )
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise StrataError(f"the factors of {module} hold values that are not numbers")
    return a, b


def _scale(settings: Fields, module: str, rank: int) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a module's name."""
    patterns = settings.child("alpha_pattern")
    try:
        own = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise StrataError(f"a key of alpha_pattern is not a regular expression ({error})") from error
    alpha = settings.number("lora_alpha") if own is None else patterns.number(own)
    return alpha / (math.sqrt(rank) if settings.switch("use_rslora", False) else rank)


def _joined(parts: list[Part], adapter: Mapping[str, LowRank]) -> LowRank:
    """The adapters of one of transformers' matrices as one. Parts that do not share a first factor add their ranks."""
    adapted = [(part, adapter[part.name]) for part in parts if part.name in adapter]
    first = adapted[0][1]
    share_a = all(np.array_equal(each.a, first.a) for _, each in adapted)
    rank = len(first.b) if share_a else sum(len(each.b) for _, each in adapted)
    a = np.zeros((len(first.a), rank), np.float32)
    b = np.zeros((rank, sum(len(part.rows) for part in parts)), np.float32)
    scale, start = abs(first.scale) or 1.0, 0  # PEFT's is positive
    for part, each in adapted:
        own = slice(start, start + len(each.b))
        a[part.columns, own] = each.a
        b[own, part.rows] = each.b * (each.scale / scale)
        start = 0 if share_a else own.stop
    return LowRank(a, b, scale)


def write_adapter(
    path: str | os.PathLike[str], checkpoint: Checkpoint, adapter: Mapping[str, LowRank], base_model: str
) -> None:
    import safetensors.numpy  # only writing needs it

    modules: dict[str, LowRank] = {}
    unwritten = set(adapter)  # a matrix may have had several names in transformers
    # Only transformers' class for pictures has an encoder, and it keeps the language model one level down.
    trunk = "model.language_model." if any(name.startswith(ENCODER_PREFIXES) for name in adapter) else "model."
    for module, parts in _matrices(checkpoint).items():
        if names := unwritten & {part.name for part in parts}:
            modules[re.sub(r"^model\.(?!visual\.)", trunk, module)] = _joined(parts, adapter)
            unwritten -= names
    if unwritten:
        raise StrataError(f"cannot save the adapter of {min(unwritten)}, as transformers has no such matrix")
    tensors = {}
    for module, each in modules.items():
        a, b = each.a.T, each.b.T
        if module == transformers_name(PATCH_EMBEDDING):  # a convolution there
            a, b = a.reshape(-1, *PATCH_SHAPE), b.reshape(*b.shape, 1, 1, 1)
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.ascontiguousarray(a)
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.ascontiguousarray(b)
    ranks = {module: len(each.b) for module, each in modules.items()}
    alphas = {module: each.scale * ranks[module] for module, each in modules.items()}
    usual_rank, usual_alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "target_modules": list(modules),
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "rank_pattern": {module: rank for module, rank in ranks.items() if rank != usual_rank},
        "alpha_pattern": {module: alpha for module, alpha in alphas.items() if alpha != usual_alpha},
    }
    folder = user_path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StrataError(f"cannot make the folder {path}: {error.strerror}") from error
    with (
        atomic_path(folder / CONFIG, _CONFIG_KIND) as config_file,
        atomic_path(folder / WEIGHTS, _WEIGHTS_KIND) as weights_file,
    ):
        config_file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        weights_file.write_bytes(safetensors.numpy.save(tensors, {"format": "pt", "strata_jax_adapter_version": "1"}))
