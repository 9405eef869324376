"""Pictures as the encoder takes them, and prompts that hold some."""

import functools
import hashlib
import io
import math
import os
import struct
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from strata_jax.errors import StrataError
from strata_jax.files import user_path

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 8192 * 8192  # of a picture as it is given
MAX_SIDE = 65_535  # resizing needs memory in proportion to a side, however thin the picture

_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side, so scale it down"
_TO_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PictureError(StrataError):
    """A picture cannot be used."""


@dataclass(frozen=True)
class PictureLimits:
    token_side: int = 32  # a token is a square of this many pixels a side
    least_tokens: int = 64  # a smaller picture is enlarged
    most_tokens: int = 2048  # a larger one is shrunk; 1920 x 1080 is not


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """Two are equal if they have the same shape and pixels."""

    pixels: np.ndarray  # uint8 [height, width, 3]; each side is a multiple of `token_side`
    token_side: int = 32

    def __post_init__(self) -> None:
        shape = self.pixels.shape
        is_rgb = self.pixels.dtype == np.uint8 and len(shape) == 3 and shape[2] == 3
        if not is_rgb or not self.pixels.size or any(side % self.token_side for side in shape[:2]):
            wanted = f"uint8 [height, width, 3] with sides that are multiples of {self.token_side}"
            raise PictureError(f"a Picture's pixels must be {wanted}, not {self.pixels.dtype} {list(shape)}")
        # Reuse goes by the digest, which must stay true when the caller draws another frame into the same array.
        object.__setattr__(self, "pixels", self.pixels.copy())
        self.pixels.flags.writeable = False

    @property
    def rows(self) -> int:
        return int(self.pixels.shape[0]) // self.token_side

    @property
    def columns(self) -> int:
        return int(self.pixels.shape[1]) // self.token_side

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @functools.cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(f"{self.rows} {self.columns} {self.token_side} ".encode())
        digest.update(self.pixels.data)
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Picture of {self.rows} x {self.columns} tokens, {self.digest.hex()[:8]}>"


class PlacedPicture(NamedTuple):
    start: int  # the index of its first token in the prompt
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + self.picture.tokens


@dataclass(frozen=True)
class Prompt:
    """Token ids, with the pad id once for each token of a picture."""

    ids: list[int]
    pictures: tuple[PlacedPicture, ...] = ()  # in order

    def __post_init__(self) -> None:
        free_from = 0
        for placed in self.pictures:
            if placed.start < free_from or placed.end > len(self.ids):
                where = f"tokens {placed.start} to {placed.end} of {len(self.ids)}"
                raise PictureError(f"a prompt's pictures must lie in it, apart and in order; one is at {where}")
            free_from = placed.end

    @property
    def image_tokens(self) -> int:
        return sum(placed.picture.tokens for placed in self.pictures)

    def text_ids(self) -> list[int]:
        """For a caller who will keep only the ids, from which the model would see no picture."""
        if self.pictures:
            raise PictureError("token ids cannot hold a picture; pass the messages themselves, or use template.prompt")
        return self.ids


type PictureSource = Image.Image | str | os.PathLike[str] | bytes | Picture


def prepare(source: PictureSource, limits: PictureLimits) -> Picture:
    """Upright, on white and resized as Qwen's processor does it. Of an animation, the first frame.

    A string is a path, and bytes are a file's content. A `Picture` stays as it is.
    """
    if isinstance(source, Picture):
        if source.token_side != limits.token_side or source.tokens > limits.most_tokens:
            raise PictureError(f"{source} was not prepared for this model's {limits}")
        return source
    image = _read(source)
    rows, columns = token_grid(image.height, image.width, limits)
    resized = image.resize((columns * limits.token_side, rows * limits.token_side), Image.Resampling.BICUBIC)
    return Picture(np.asarray(resized), limits.token_side)


def token_grid(height: int, width: int, limits: PictureLimits) -> tuple[int, int]:
    """The rows and columns of tokens for a picture of this size. They never make more than `most_tokens`."""
    side, most = limits.token_side, limits.most_tokens
    least = min(limits.least_tokens, most)
    rows, columns = round(height / side), round(width / side)
    if rows * columns < least:
        growth = math.sqrt(least * side**2 / (height * width))
        rows, columns = (math.ceil(length * growth / side) for length in (height, width))
    if rows * columns > most:
        excess = math.sqrt(height * width / (most * side**2))
        # A very thin picture keeps one token across, so its length is cut to the limit.
        rows, columns = (min(max(math.floor(length / excess / side), 1), most) for length in (height, width))
    return rows, columns


def _read(source: object) -> Image.Image:
    if isinstance(source, Image.Image):
        return _decoded(source, "the picture")
    if isinstance(source, bytes):
        return _decoded(io.BytesIO(source), "the picture")
    if not isinstance(source, str | os.PathLike):
        raise PictureError(f"a picture must be a PIL image, a path or a file's bytes, not {type(source).__name__}")
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        raise PictureError(f"{source!r:.80} is a URL, which is never opened; give the picture's path or bytes")
    try:
        with user_path(source).open("rb") as file:
            return _decoded(file, os.fspath(source))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise PictureError(f"cannot read the picture {os.fspath(source)!r:.300}: {cause}") from error


def _decoded(source: Image.Image | IO[bytes], name: str) -> Image.Image:
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
        # So far only the header has been read.
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise PictureError(f"{name} is {image.width} x {image.height}; {_TOO_LARGE}")
        if not image.width or not image.height:
            raise PictureError(f"{name} has no pixels")
        if image.mode in ("I", "F"):
            raise PictureError(f"{name} has the mode {image.mode}, which does not say what white is; convert it to RGB")
        image.load()
        return _rgb_on_white(_upright(image))
    except PictureError:
        raise
    except Image.UnidentifiedImageError:
        raise PictureError(f"{name} is not a PNG, JPEG, WebP or GIF file; save it as one of those") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PictureError(f"{name} is too large; {_TOO_LARGE}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise PictureError(f"{name} is damaged or cut off ({error}); save it again") from error


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the other tags anew, and fails on one that a camera has got wrong."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers show it as it is stored
        return image
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _rgb_on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # 16-bit grey, which Pillow's conversion would clip
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
