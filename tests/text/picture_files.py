"""Pictures for tests, and their files."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(seed, rows=2, columns=3):
    """Of that many tokens."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32 * rows, 32 * columns, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def png_that_claims(width, height):
    """It has no such pixels, so decoding it would give another error."""
    data = saved(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def are_shown(pictures, images):
    return [each.pixels.tobytes() for each in pictures] == [image.tobytes() for image in images]
