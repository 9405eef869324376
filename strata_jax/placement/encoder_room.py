"""What pictures need: the encoder's weights and the encoded rows in RAM, and a workspace on the first device."""

import math
from collections.abc import Iterator

from strata_jax.checkpoint import EncoderCheckpoint, Tensor
from strata_jax.placement.plan import Plan
from strata_jax.placement.report import Use

ENCODED_BYTES = 256 << 20  # of recent pictures: twelve of Flash-Next's screenshots

_FLOAT = 4
_PATCHES_IN_A_TOKEN = 4
_SCORES = 1 << 25  # that attention holds at a time
_FRAGMENTATION = 1.2


def _held_bytes(tensor: Tensor, plan: Plan) -> int:
    return _FLOAT * math.prod(tensor.shape) if plan.arithmetic.widen else tensor.nbytes


def host_uses(encoder: EncoderCheckpoint, plan: Plan) -> Iterator[Use]:
    yield Use("host", "encoder", "weights", sum(_held_bytes(each, plan) for each in encoder.tensors.values()))
    yield Use("host", "encoder", "encoded pictures", ENCODED_BYTES)


def workspace(encoder: EncoderCheckpoint, plan: Plan, rows: int) -> int:
    """For the largest picture that is encoded under the loan to a chunk of so many rows."""
    tokens = max((each for each in plan.picture_buckets if plan.rows_for_picture(each) <= rows), default=0)
    if not tokens:
        return 0
    config, patches = encoder.config, _PATCHES_IN_A_TOKEN * tokens
    in_attention = 6 * patches * config.width + 2 * min(_SCORES, config.heads * patches**2)
    in_feed_forward = 2 * patches * config.ffn_width
    merged = _PATCHES_IN_A_TOKEN * config.width
    weights = merged * (merged + config.out_width)  # of the merger, the largest part: as sent, and dequantised
    floats = 3 * patches * config.width + max(in_attention, in_feed_forward) + 2 * weights
    return math.ceil(_FRAGMENTATION * _FLOAT * floats)
