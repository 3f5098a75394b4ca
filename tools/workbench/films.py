"""Writes small videos whose frames can be told apart after compression."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image


def numbered(number: int) -> Image.Image:
    """A frame that shows its number as eight black or white bars."""
    bars = np.unpackbits(np.array([number], np.uint8)).repeat(16) * 255
    return Image.fromarray(np.tile(bars, (64, 1))).convert("RGB")


def numbers(frames: Iterable[Image.Image]) -> list[int]:
    return [int(np.packbits(np.asarray(frame.convert("L"))[32, 8::16] > 128)[0]) for frame in frames]


def film(
    path: Path,
    stamps: Iterable[int],
    *,
    rate: int = 10,
    codec: str = "libx264",
    pixels: str = "yuv420p",
    keyframe_every: int = 12,
    draw: Callable[[int], Image.Image] = numbered,
    prepare: Callable[[Any], None] = lambda _: None,
) -> Path:
    """`stamps` are the frames' times, in steps of 1 / `rate` seconds."""
    with av.open(str(path), "w") as container:
        reordered = "2" if codec.startswith(("libx26", "mpeg")) else "0"
        options = {"g": str(keyframe_every), "bf": reordered, "sc_threshold": "0", "deadline": "realtime"}
        options["auto-alt-ref"] = "0"  # or VP8 takes no transparency
        stream: Any = container.add_stream(codec, rate, options=options)
        stream.width, stream.height = draw(0).size
        stream.pix_fmt = "rgb8" if codec == "gif" else pixels
        prepare(stream)
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.asarray(draw(number).convert("RGBA")), "rgba")
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def damage_frame(path: Path, number: int) -> None:
    """Zeros the bytes of the frame that is shown as that one, as a bad sector does."""
    with av.open(str(path)) as container:
        packets = sorted((each for each in container.demux(video=0) if each.size), key=lambda each: each.pts or 0)
        stored, near = bytes(packets[number]), packets[number].pos or 0
    content = path.read_bytes()
    start = content.index(stored, near)
    path.write_bytes(content[:start] + bytes(len(stored)) + content[start + len(stored) :])
