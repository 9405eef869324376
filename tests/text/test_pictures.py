"""Pictures as people have them. tests/model compares resizing with transformers'."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from strata_jax import StrataError
from strata_jax.text.pictures import Picture, PictureLimits, prepare, token_grid
from tests.text.picture_files import noise, png_that_claims, saved
from tests.text.vocabularies import seeded

LIMITS = PictureLimits(least_tokens=1)


def blocks(*values, dtype=np.uint8):
    """Two rows of three tokens, each of one value."""
    return np.array(values, dtype).reshape(2, 3, *np.shape(values[0])).repeat(32, 0).repeat(32, 1)


COLOURS = blocks((200, 30, 30), (30, 200, 30), (30, 30, 200), (0, 0, 0), (120, 130, 140), (255, 255, 255))
GREYS = blocks(0, 10, 100, 128, 200, 255)
CLEAN, GREY = Image.fromarray(COLOURS), Image.fromarray(GREYS)
IS_WHITE = COLOURS.min(axis=2) == 255
# What is transparent is dark underneath.
TRANSPARENT = Image.fromarray(np.dstack([COLOURS, np.full_like(GREYS, 255)]) * ~IS_WHITE[..., None])
DARK_GREYS = np.where(IS_WHITE, np.uint8(7), GREYS)
PALETTE = Image.fromarray(blocks(0, 1, 2, 3, 4, 5))
PALETTE.putpalette([*COLOURS[::32, ::32].ravel()[:15].tolist(), 9, 9, 9])
# How a camera stores the upright picture, for each value of EXIF's orientation.
STORED = {
    2: COLOURS[:, ::-1],
    3: COLOURS[::-1, ::-1],
    4: COLOURS[::-1],
    5: COLOURS.swapaxes(0, 1),
    6: np.rot90(COLOURS),
    7: COLOURS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(COLOURS, -1),
}
FINE = {"quality": 100, "subsampling": 0}


def turned(orientation, format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(Image.fromarray(STORED[orientation]), format, exif=exif, **options)


def exif_with_a_wrong_tag():
    """Orientation 6, and the resolution as text."""
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)


def animated(format, **options):
    return saved(CLEAN, format, save_all=True, append_images=[noise(1)], **options)


COLOURED_FILES = {
    "png": saved(CLEAN),
    "jpeg": saved(CLEAN, "JPEG", **FINE),
    "progressive jpeg": saved(CLEAN, "JPEG", progressive=True, **FINE),
    "cmyk jpeg": saved(CLEAN.convert("CMYK"), "JPEG", **FINE),
    "jpeg with a phone's second picture": animated("MPO", **FINE),
    "transparent png": saved(TRANSPARENT),
    "transparent webp": saved(TRANSPARENT, "WEBP", lossless=True),
    "transparent palette png": saved(PALETTE, transparency=5),
    "transparent gif": saved(PALETTE, "GIF", transparency=5),
    "animated gif": animated("GIF"),
    "animated png": animated("PNG"),
    "animated webp": animated("WEBP", lossless=True),
    "turned png": turned(6, "PNG"),
    "turned webp": turned(8, "WEBP", lossless=True),
    "turned jpeg with a wrong tag": saved(Image.fromarray(STORED[6]), "JPEG", exif=exif_with_a_wrong_tag(), **FINE),
    "png with unreadable exif": saved(CLEAN, exif=b"Exif\0\0not a TIFF header"),
    "jpeg with a video after it": saved(CLEAN, "JPEG", **FINE) + b"\0\0\0\x18ftypmp42" * 99,
    **{f"turned jpeg {orientation}": turned(orientation, "JPEG", **FINE) for orientation in STORED},
}
GREY_FILES = {
    "png": saved(GREY),
    "jpeg": saved(GREY, "JPEG", **FINE),
    "16-bit png": saved(Image.fromarray(GREYS.astype(np.uint16) * 257)),
    "transparent 16-bit png": saved(Image.fromarray(DARK_GREYS.astype(np.uint16) * 257), transparency=7 * 257),
    "png with alpha": saved(Image.fromarray(np.dstack([DARK_GREYS, ~IS_WHITE * np.uint8(255)]))),
}


def difference(data, expected):
    return np.abs(prepare(data, LIMITS).pixels.astype(int) - expected).max()


@pytest.mark.parametrize("kind", COLOURED_FILES)
def test_a_coloured_file_gives_the_clean_picture(kind):
    assert difference(COLOURED_FILES[kind], COLOURS) <= ("jpeg" in kind)  # which rounds to its own colours


@pytest.mark.parametrize("kind", GREY_FILES)
def test_a_grey_file_gives_the_clean_picture(kind):
    assert difference(GREY_FILES[kind], GREYS[..., None]) == 0


def test_half_transparent_is_mixed_with_white():
    assert difference(Image.new("RGBA", (32, 32), (0, 100, 255, 51)), [204, 224, 255]) == 0


def test_every_kind_of_source_gives_one_picture(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = turned(6, "PNG")
    (path := tmp_path / "a shot.jpg").write_bytes(data)  # the name is wrong, as often
    sources = [data, path, str(path), "~/a shot.jpg", Image.open(io.BytesIO(data)), Picture(COLOURS)]
    assert {prepare(source, LIMITS) for source in sources} == {Picture(COLOURS)}


def test_the_digest_covers_content_and_shape():
    one_bit = COLOURS.copy()
    one_bit[-1, -1, -1] ^= 1
    assert len({Picture(pixels).digest for pixels in (COLOURS, one_bit, COLOURS.reshape(96, 64, 3))}) == 3


def test_a_picture_keeps_its_pixels_when_their_array_is_drawn_on():
    frame = COLOURS.copy()
    first = Picture(frame)
    frame[0, 0] = 0
    assert first == Picture(COLOURS) != Picture(frame)
    with pytest.raises(ValueError, match="read-only"):
        first.pixels[0, 0] = 0


@seeded
@given(st.integers(1, 65_535), st.integers(1, 65_535) | st.integers(1, 40), st.integers(1, 5000))
def test_no_picture_has_more_tokens_than_the_limit(height, width, most):
    rows, columns = token_grid(height, width, PictureLimits(most_tokens=most))
    assert min(rows, columns) >= 1 and rows * columns <= most


@pytest.mark.parametrize(("size", "grid"), [((1920, 1080), (34, 60)), ((1, 1), (8, 8)), ((9000, 1), (1, 759))])
def test_a_screenshot_a_dot_and_a_line(size, grid):
    picture = prepare(Image.new("RGB", size, "red"), PictureLimits())
    assert (picture.rows, picture.columns) == grid and (picture.pixels == (255, 0, 0)).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (png_that_claims(8193, 8192), "is 8193 x 8192; the limit is 67,108,864 pixels"),
        (png_that_claims(10_000, 10_000), "scale it down"),
        (png_that_claims(60_000, 60_000), "scale it down"),
        (png_that_claims(70_000, 1), "65,535 a side"),
        (saved(noise(0))[:5000], "damaged or cut off"),
        (saved(noise(0), "JPEG")[:2000], "damaged or cut off"),
        (saved(CLEAN, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (b"", "not a PNG"),
        ("absent.png", "'absent.png': No such file"),
        (".", "Is a directory"),
        ("data:image/png;base64,AAAA", "is a URL"),
        (Image.new("RGB", (0, 5)), "no pixels"),
        (Image.fromarray(GREYS.astype(np.int32)), "mode I, which does not say what white is"),
        (Image.fromarray(GREYS / np.float32(255)), "mode F"),
        (COLOURS, "not ndarray"),
        (Picture(COLOURS, token_side=16), "not prepared for this model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_that_cannot_be_used_is_refused_with_the_cause(source, cause):
    with pytest.raises(StrataError, match=cause):
        prepare(source, LIMITS)
