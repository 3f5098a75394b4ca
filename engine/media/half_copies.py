"""Tells a half-copied image, which decoders complete without a word.

Such a file is short, or it ends in zeros where the copier had reserved its whole size.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

TELLING_ZEROS = bytes(24)  # more than any encoder pads with
_VISIBLE = 16  # of 255


class HalfCopied(ValueError):
    def __str__(self) -> str:
        return "the file is truncated, and part of it is missing"


def refuse_early_end(image: Any) -> None:
    """Before loading. Some node packs set Pillow's LOAD_TRUNCATED_IMAGES, which paints the missing part black."""

    def read(size: int) -> bytes:
        if not (block := image.fp.read(size)):
            raise HalfCopied
        return bytes(block)

    if not hasattr(image, "load_read"):  # Pillow's hook for a format's own reading
        image.load_read = read


def check_ending(image: Image.Image, data: bytes, decode: Callable[[bytes], Image.Image]) -> None:
    """`image` is what `decode` made of `data`."""
    if image.format == "JPEG2000":
        missing = data.rfind(b"\xff\xd9") < data.rfind(b"\xff\x90\0\x0a")  # no end after its last tile's start
    elif not data.endswith(TELLING_ZEROS):
        missing = False
    elif image.format in ("AVIF", "HEIF"):  # their codecs end every image with a set bit
        missing = _is_made_of_the_zeros(image, data, decode)
    else:
        brightness = np.atleast_3d(np.asarray(image)).max(axis=2)
        missing = _breaks_off(brightness) or _breaks_off(brightness[::-1])  # BMP and TGA begin at the bottom
    if missing:
        raise HalfCopied


def _is_made_of_the_zeros(image: Image.Image, data: bytes, decode: Callable[[bytes], Image.Image]) -> bool:
    kept = len(data.rstrip(b"\0")) + len(TELLING_ZEROS) // 2
    return decode(data[:kept].ljust(len(data), b"\x5a")).tobytes() != image.tobytes()


def _breaks_off(brightness: np.ndarray) -> bool:
    """Zeros are black pixels in a file that is not compressed. But no black border begins in the middle of a row."""
    width, pixels = brightness.shape[1], brightness.ravel()
    end = len(pixels) - int((pixels[::-1] != 0).argmax())
    done = end % width
    if end < width or len(pixels) - end < width or not 0 < done < width - 1:
        return False
    visible = pixels[end - width : end] > _VISIBLE
    above_the_gap, before_the_gap = visible[:-done], visible[-done:]
    return bool(min(above_the_gap.mean(), before_the_gap.mean()) > 0.5 and pixels[end - done])
