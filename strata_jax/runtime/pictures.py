"""Encodes pictures on the first stage's device, and gives a prompt's rows their embeddings and rotary positions.

The encoder's weights stay in RAM, and each part is sent for its one call. So they take no expert's slot while decoding.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding.positions import spans_of
from strata_jax.decoding.taps import without_adapters
from strata_jax.model import Loader, Source
from strata_jax.model.encoder import TOKEN_SIDE, Patches
from strata_jax.model.picture_rows import GivenEmbeddings, Rotary, rotary_positions
from strata_jax.model.serving import engine_encoder
from strata_jax.model.transfer import send
from strata_jax.model.weights import distinct
from strata_jax.placement.encoder_room import ENCODED_BYTES
from strata_jax.placement.plan import Plan, picture_bucket
from strata_jax.progress import reading
from strata_jax.runtime.processes import Placed
from strata_jax.runtime.programs import Device, program
from strata_jax.runtime.work import Chunk
from strata_jax.text.pictures import Picture, PlacedPicture


def encode_part(part: Any, *inputs: Any) -> Any:
    return part(*inputs)


def rotary_of(chunk: Chunk, rows: int) -> Rotary:
    positions_at = functools.partial(rotary_positions, spans=spans_of(chunk.pictures))
    return Rotary.of(np.arange(chunk.start, chunk.start + rows), positions_at)


class Encoded(NamedTuple):
    start: int
    values: np.ndarray  # float32[tokens, width]


def embeddings_of(pictures: Iterable[Encoded], start: int, length: int, rows: int) -> GivenEmbeddings | None:
    """For `length` tokens from `start`, padded to `rows`. None if they are all text."""
    given = None
    for picture in pictures:
        first, end = max(start, picture.start), min(start + length, picture.start + len(picture.values))
        if first < end:
            given = given or GivenEmbeddings(
                np.zeros((rows, picture.values.shape[1]), np.float32), np.zeros(rows, bool)
            )
            given.values[first - start : end - start] = picture.values[first - picture.start : end - picture.start]
            given.is_given[first - start : end - start] = True
    return given


class PictureEncoder:
    """It lives in the first stage's process, as only that is sure to compile for the stage's card."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, device: Device) -> None:
        self._device = device
        encoder = engine_encoder(checkpoint, Source({}, plan.arithmetic.implementation, plan.arithmetic.widen))
        total = sum(tensor.nbytes for each in distinct(encoder) for tensor in each.tensors)
        with reading("loading the picture encoder", total) as advance:
            self._parts = [
                jax.device_get(Loader(advance).load(part, device))
                for part in (encoder.patch_embed, *encoder.blocks, encoder.merger)
            ]

    def _through(self, parts: Sequence[Any], picture: Picture) -> np.ndarray:
        embedding, *blocks, merger = parts
        run, patches = program(encode_part), Patches.of(picture.pixels, picture_bucket(picture.tokens))
        with TraceAnnotation("encode_picture"):
            x, grid = run(*send((embedding, patches), self._device))
            for block in blocks:
                weights = send(block, self._device)  # while the block before it runs
                x = run(weights, x.block_until_ready(), grid)  # the wait keeps further blocks off the device
            padded = np.asarray(run(send(merger, self._device), x))
        return padded[: picture.tokens].copy()

    def encode(self, picture: Picture, *, adapter: bool) -> np.ndarray:
        """float32[tokens, width]."""
        return self._through(self._parts if adapter else without_adapters(self._parts), picture)

    def warm_up(self, tokens: int) -> None:
        """One block of each kind is enough."""
        kinds = {(jax.tree.structure(each), *map(np.shape, jax.tree.leaves(each))): each for each in self._parts}
        self._through(list(kinds.values()), Picture(np.zeros((TOKEN_SIDE, TOKEN_SIDE * tokens, 3), np.uint8)))


class _RecentKey(NamedTuple):
    scope: str  # or the time to the first token would tell whether somebody else has sent a picture
    digest: bytes


class Pictures:
    """Keeps the rows of the latest pictures, so that each is encoded once."""

    def __init__(self, encoder: Placed[PictureEncoder], plan: Plan, width: int) -> None:
        self._encoder, self._plan, self.width = encoder, plan, width
        self._recent: collections.OrderedDict[_RecentKey, np.ndarray] = collections.OrderedDict()

    def encoded(self, chunk: Chunk, lend: Callable[[int], None]) -> list[Encoded]:
        """The pictures in a chunk or in the token after it. `lend` frees the workspace of a chunk of so many rows."""

        def recalled(placed: PlacedPicture) -> Encoded:
            key = _RecentKey(chunk.scope, placed.picture.digest)
            if key not in self._recent:
                lend(self._plan.rows_for_picture(placed.picture.tokens))
                self._recent[key] = self._encoder.ask(PictureEncoder.encode, placed.picture, adapter=chunk.adapter)
            self._recent.move_to_end(key)
            while len(self._recent) > 1 and sum(each.nbytes for each in self._recent.values()) > ENCODED_BYTES:
                self._recent.popitem(last=False)
            return Encoded(placed.start, self._recent[key])

        return [recalled(each) for each in chunk.pictures if each.start <= chunk.end and each.end > chunk.start]

    def warm_up(self, tokens: int) -> None:
        self._encoder.ask(PictureEncoder.warm_up, tokens)
