"""GGUF tensor types: their block sizes, and conversion to and from float32."""

import math

import gguf
import ml_dtypes
import numpy as np

from strata_jax.errors import StrataError

FP8 = "F8_E4M3"  # only an n-gram table stays in this type
SCALED_NVFP4 = "NVFP4_F16"  # in no file: NVFP4 with float16 block scales, into which the tensor's scale is multiplied

# Q2_0 and FP8 are newer than the gguf package, so they are added here.
TYPE_IDS = {kind.name: kind.value for kind in gguf.GGMLQuantizationType} | {"Q2_0": 42, FP8: 43}
BLOCKS = {kind.name: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}  # weights, bytes
BLOCKS |= {"Q2_0": (64, 18), FP8: (1, 1), SCALED_NVFP4: (64, 40)}

FLOAT_TYPES = ("F32", "F16", "BF16")
WRITABLE_TYPES = (*FLOAT_TYPES, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4", "TQ2_0", "TQ1_0")
READABLE_TYPES = (
    *WRITABLE_TYPES,
    *("Q2_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "NVFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
MODEL_TYPES = (*READABLE_TYPES, FP8, SCALED_NVFP4)  # that the tensors of an opened model may have
_LONG_ROW = 4096  # values


def fits(width: int, type: str) -> bool:
    """Whether a row of `width` values is a whole number of blocks."""
    return width % BLOCKS[type][0] == 0


def row_bytes(width: int, type: str) -> int:
    weights, size = BLOCKS[type]
    if width % weights:
        raise StrataError(f"rows of {width} values do not fit the {weights}-value blocks of {type}")
    return width // weights * size


def writable_type(name: str) -> str:
    """The GGUF spelling of a type that `quantize` can produce."""
    if name.upper() not in WRITABLE_TYPES:
        raise StrataError(f"cannot quantise to {name}; the choices are {', '.join(WRITABLE_TYPES).lower()}")
    return name.upper()


def dequantize(raw: np.ndarray, type: str) -> np.ndarray:
    """uint8[..., row_bytes] -> float32[..., width]."""
    if type not in MODEL_TYPES:
        raise StrataError(f"cannot dequantise {type}; the known types are {', '.join(MODEL_TYPES)}")
    raw = np.ascontiguousarray(raw)
    weights, size = BLOCKS[type]
    shape = (*raw.shape[:-1], raw.shape[-1] // size * weights)
    if type == "BF16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if type == "Q2_0":
        blocks = raw.reshape(-1, size)
        scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
        codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8)) & 3
        return ((codes.reshape(-1, weights).astype(np.float32) - 1) * scales).reshape(shape)
    if type == FP8:
        return raw.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    if type == SCALED_NVFP4:
        blocks = raw.reshape(-1, size)
        scales = blocks[:, :8].copy().view(np.float16).astype(np.float32)
        pairs = blocks[:, 8:].reshape(-1, 4, 8)
        levels = np.array(gguf.quants.NVFP4.kvalues, np.float32)[np.concatenate([pairs & 15, pairs >> 4], -1)]
        return (levels * scales[..., None]).reshape(shape)
    if not raw.size:
        return np.empty(shape, np.float32)
    return gguf.quants.dequantize(_in_long_rows(raw, shape[-1]), gguf.GGMLQuantizationType[type]).reshape(shape)


def _in_long_rows(array: np.ndarray, width: int) -> np.ndarray:
    """Neighbouring rows, joined. The gguf package converts 16 rows a call, so short ones leave it mostly overhead."""
    rows = math.prod(array.shape[:-1])
    joined = max(count for count in range(1, math.ceil(_LONG_ROW / width) + 1) if rows % count == 0)
    return array.reshape(rows // joined, -1)


def scale_nvfp4(raw: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """NVFP4 rows times float32[rows], as `SCALED_NVFP4`. Each block's product is rounded to float16."""
    blocks = raw.reshape(len(raw), raw.shape[1] // 36, 36)
    own = gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8))[blocks[..., :4]]
    products = (own * scales[:, None, None]).astype(np.float16)
    return np.concatenate([products.view(np.uint8), blocks[..., 4:]], -1).reshape(len(raw), blocks.shape[1] * 40)


def quantize(values: np.ndarray, type: str) -> np.ndarray:
    """float[..., width] -> uint8[..., row_bytes]."""
    type = writable_type(type)
    values = np.ascontiguousarray(values, np.float32)
    shape = (*values.shape[:-1], row_bytes(values.shape[-1], type))
    if not values.size:
        return np.empty(shape, np.uint8)
    raw = gguf.quants.quantize(_in_long_rows(values, values.shape[-1]), gguf.GGMLQuantizationType[type])
    return raw.view(np.uint8).reshape(shape)
