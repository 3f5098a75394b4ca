"""A PNG as Pillow should get it: whole, and without text that Pillow's process-wide limits would refuse."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO

from PIL.PngImagePlugin import PngStream

from .half_copies import HalfCopied

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_TEXTS = b"tEXt", b"zTXt", b"iTXt"
_ORIENTATION_KEYS = b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"
_INFLATED_AT_ONCE = 1 << 14  # grows a thousandfold at most


def plain_png(data: bytes) -> bytes:
    kept, pixels, keys, ended = [SIGNATURE], [], set(_ORIENTATION_KEYS), False
    for kind, body, chunk in _chunks(data):
        ended = kind == b"IEND"
        if kind == b"IDAT":
            pixels.append(body)
        if kind in _TEXTS:
            if (key := body[:80].partition(b"\0")[0]) not in keys:
                continue
            keys.remove(key)
        if not ended and (kind not in (*_TEXTS, b"iCCP") or _suits_pillow(kind, body)):
            kept.append(chunk)
    if not ended and not _inflates_to_its_end(b"".join(pixels)):
        raise HalfCopied
    return b"".join([*kept, _END])


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """The kind, the body and the whole of each, up to where the file ends or turns to zeros."""
    start, kind = len(SIGNATURE), b""
    while kind != b"IEND" and (kind := data[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        if end > len(data) and kind != b"IDAT":
            return
        yield kind, data[start + 8 : end - 4], data[start:end].ljust(min(end, len(data) + 4) - start, b"\0")
        start = end


def _suits_pillow(kind: bytes, body: bytes) -> bool:
    with suppress(ValueError, SyntaxError, IndexError):
        PngStream(BytesIO(body)).call(kind, 0, len(body))
        return True
    return False


def _inflates_to_its_end(packed: bytes) -> bool:
    """Which includes a checksum of the pixels."""
    inflater = zlib.decompressobj()
    with suppress(zlib.error):
        for start in range(0, len(packed), _INFLATED_AT_ONCE):
            inflater.decompress(packed[start : start + _INFLATED_AT_ONCE])
    return inflater.eof
