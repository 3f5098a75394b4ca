"""Decodes a JPEG, at a fraction of its size where that is enough, and only if the whole image is there."""

import math
import re
from collections.abc import Callable, Iterator
from io import BytesIO

from PIL import Image, JpegImagePlugin

from .half_copies import HalfCopied

SIGNATURE = b"\xff\xd8\xff"
_SCAN, _END = 0xDA, 0xD9
_END_MARKER = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # but for those that have no length
_RESTARTS = range(0xD0, 0xD8)
_NOISE = bytes(range(37, 255, 7))


def decode_jpeg(data: bytes, enough_pixels: int, check_size: Callable[[Image.Image], None]) -> Image.Image:
    def decoded(content: bytes) -> Image.Image:
        image = JpegImagePlugin.JpegImageFile(BytesIO(content))
        check_size(image)
        if enough_pixels:
            scale = math.sqrt(2 * enough_pixels / (image.width * image.height))  # twice, to leave the resize detail
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        image.load()
        return image

    segments = list(_segments(data))
    if segments and segments[-1][0] == _END:
        return decoded(data)
    # Many whole images lack only their end marker. Given one, the decoder makes up whatever else is missing.
    data = data[: len(data.rstrip(b"\0")) + 2]  # its own last bytes may be zeros
    image = decoded(data + _END_MARKER)
    scans = [header for marker, header in segments if marker == _SCAN]
    if not _cover_all(scans, len(image.getbands())) or image.tobytes() != decoded(_with_noise(data)).tobytes():
        raise HalfCopied
    return image


def _with_noise(data: bytes) -> bytes:
    """Continued with data that only an unfinished image takes up, whether or not it waits for a restart marker."""
    scan = data[data.rfind(bytes([0xFF, _SCAN])) :]
    restarts = sum(scan.count(bytes([0xFF, marker])) for marker in _RESTARTS)
    return data + _NOISE + bytes([0xFF, _RESTARTS[restarts % 8]]) + _NOISE + _END_MARKER


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The markers of the first image, with their headers. A thumbnail lies inside a header, and is passed over."""
    position, marker = 0, 0
    while marker != _END and (found := _MARKER.search(data, position)):
        start, marker = found.end(), found[0][1]
        position = start + int.from_bytes(data[start : start + 2], "big")
        yield marker, data[start + 2 : position]


def _cover_all(scans: list[bytes], channels: int) -> bool:
    """Whether they hold the last bit of all 64 coefficients of each channel. A progressive JPEG needs many."""
    finished = {
        (channel, coefficient)
        for scan in scans
        if len(scan) > 3 and not scan[-1] & 15
        for channel in scan[1:-3:2]
        for coefficient in range(scan[-3], scan[-2] + 1)
    }
    return len(finished) >= 64 * channels
