"""What Pillow does not tell of a WebP: whether all of it is there, and the times of its frames without decoding."""

from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from itertools import accumulate

from PIL import Image

from .half_copies import TELLING_ZEROS, HalfCopied

_ANIMATED, _TRANSPARENT = 0x02, 0x10
_DEFAULT_MILLISECONDS = 100  # for a frame that states no duration, as in browsers


def is_webp(data: bytes) -> bool:
    return data[:4] == b"RIFF" and data[8:12] == b"WEBP"


def frame_times(data: bytes) -> list[float]:
    frames = (start for kind, start, _ in _chunks(data) if kind == b"ANMF")
    lengths = [_number(data[start + 12 : start + 15]) or _DEFAULT_MILLISECONDS for start in frames]
    return [time / 1000 for time in accumulate(lengths[:-1], initial=0)]


def plain_webp(data: bytes) -> bytes:
    """Whole, and as Pillow should get it. What an animation's frames leave bare is transparent, whatever it claims."""
    _check_ending(data)
    if data[12:16] == b"VP8X" and data[20] & _ANIMATED:
        return data[:20] + bytes([data[20] | _TRANSPARENT]) + data[21:]
    return data


def _check_ending(data: bytes) -> None:
    """It has no checksum, and a flat image ends in zeros too. But that one cannot be decoded without them."""
    *_, (kind, start, end) = _chunks(data)
    if kind not in (b"VP8 ", b"VP8L") or not data.endswith(TELLING_ZEROS, start, end):
        return
    size = (end - start - len(TELLING_ZEROS) // 2) // 2 * 2
    content = data[8 : start - 4] + size.to_bytes(4, "little") + data[start : start + size]
    with suppress(OSError, EOFError):
        Image.open(BytesIO(b"RIFF" + len(content).to_bytes(4, "little") + content), formats=["WEBP"]).load()
        raise HalfCopied


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The kind of each, and where its body starts and ends."""
    position = 12
    while position == 12 or position + 8 <= 8 + _number(data[4:8]):
        kind, end = data[position : position + 4], position + 8 + _number(data[position + 4 : position + 8])
        if end > len(data) or not any(kind):
            raise HalfCopied
        yield kind, position + 8, end
        position = end + end % 2


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")
