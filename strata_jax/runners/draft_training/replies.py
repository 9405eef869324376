"""The model's own replies and hidden states, captured by the engine and kept in a file for each conversation."""

import collections
import functools
import hashlib
import logging
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from pallas_kernels.matmul import to_half
from pallas_kernels.rows import TILE
from strata_jax import Engine, Handle, Result, StrataError
from strata_jax.checkpoint import Checkpoint, open_checkpoint
from strata_jax.files import OWN_FILE, atomic_path
from strata_jax.model import Head, Residual
from strata_jax.runners.draft_training.head import load_model_head
from strata_jax.runners.runner import make_folder
from strata_jax.text import ChatTemplate, Tokenizer

logger = logging.getLogger(__name__)

_TOP_K = 40
_CHUNK = 128  # most prompts are shorter
_FILE_VERSION = 1  # which a file without the field has too


class Request(NamedTuple):
    prompt: str
    temperature: float = 0.0
    seed: int = 0


class Conversation(NamedTuple):
    tokens: np.ndarray  # int32[n]: the prompt and the reply, less the reply's last token
    hidden: np.ndarray  # float16[n, streams, width]
    greedy: np.ndarray  # int32[n]: the model's best token after each position; within the prompt, the prompt's next
    prompt_length: int


class _Wanted(NamedTuple):
    path: Path
    request: Request
    ids: list[int]


def collect_replies(
    model: str | Path, requests: Sequence[Request], folder: Path, *, length: int, slots: int, quantize: str = "none"
) -> list[Conversation]:
    """A conversation of at most `length` tokens for each request. Only those that `folder` lacks are generated."""
    checkpoint = open_checkpoint(model, quantize=quantize, mtp="none")
    template = ChatTemplate(checkpoint.vocabulary, Tokenizer(checkpoint.vocabulary))
    types = sorted({tensor.type for tensor in checkpoint.tensors.values()})
    wanted = []
    for request in requests:
        ids = template.encode([{"role": "user", "content": request.prompt}])
        if len(ids) >= length:
            raise StrataError(f"the prompt {request.prompt[:40]!r} has {len(ids)} tokens; raise --length from {length}")
        key = repr((checkpoint.fingerprint, types, ids, request.temperature, request.seed, length))
        wanted.append(_Wanted(folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz", request, ids))
    missing = list({each.path: each for each in wanted if not each.path.exists()}.values())
    logger.info("%d of %d conversations are still to be generated", len(missing), len(wanted))
    if missing:
        make_folder(folder)
        shape = {"max_context": length + 1, "prefill": _CHUNK, "batch": min(slots, TILE)}
        with Engine.load(model, quantize=quantize, mtp="none", spec=1, suffix_draft=0, reuse=False, **shape) as engine:
            made = _generate(engine, checkpoint, missing, length, slots)
            for each, conversation in zip(missing, tqdm(made, "replies", len(missing), mininterval=10), strict=True):
                with atomic_path(each.path, OWN_FILE) as temporary:
                    np.savez(temporary, version=_FILE_VERSION, **conversation._asdict())
    return [_read(each.path) for each in wanted]


def _read(path: Path) -> Conversation:
    try:
        with path.open("rb") as opened, np.load(opened) as file:
            if (version := int(file.get("version", 1))) > _FILE_VERSION:
                raise StrataError(f"{path} has version {version}, from a later release; give another --work folder")
            return Conversation(file["tokens"], file["hidden"], file["greedy"], int(file["prompt_length"]))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise StrataError(f"cannot read the reply in {path} ({error}); delete it, and it is generated again") from error


@jax.jit
def _draft_input(head: Head, residual: Array) -> Array:
    """What a draft head takes, from the residual after the last layer."""
    hidden, _ = head(Residual(residual.reshape(len(residual), -1, residual.shape[-1])), with_logits=False)
    return to_half(hidden)


def _generate(
    engine: Engine, checkpoint: Checkpoint, wanted: Sequence[_Wanted], length: int, most_submitted: int
) -> Iterator[Conversation]:
    """In the order of `wanted`."""
    point = f"layers.{engine.config.layers - 1}.residual"
    # Only its norm is used. It runs on the host, as the engine may have taken all of the card.
    head = load_model_head(checkpoint, vocabulary=np.arange(1), device=jax.devices("cpu")[0])
    submit = functools.partial(engine.submit, top_k=_TOP_K, logprobs=1, capture=[point])

    def conversation(ids: list[int], handle: Handle[Result]) -> Conversation:
        result = handle.result
        residual = result.captured[point]
        padded = np.zeros((length, *residual.shape[1:]), np.float32)  # so that one program serves all
        padded[: len(residual)] = residual
        best = [alternatives[0][0] for alternatives in result.top_logprobs]
        return Conversation(
            tokens=np.array(ids + result.tokens[:-1], np.int32),
            hidden=np.asarray(_draft_input(head, padded))[: len(residual)],
            greedy=np.array(ids[1:] + best, np.int32),
            prompt_length=len(ids),
        )

    running: collections.deque[tuple[list[int], Handle[Result]]] = collections.deque()
    for _, request, ids in wanted:
        running.append((ids, submit(ids, max_new_tokens=length, temperature=request.temperature, seed=request.seed)))
        if len(running) == most_submitted:
            yield conversation(*running.popleft())
    while running:
        yield conversation(*running.popleft())
