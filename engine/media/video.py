"""Picks frames from a video, each with its true time, without holding the whole clip in memory."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from PIL import Image

from ...errors import FoveaError
from ..cancellation import check_cancelled
from ..request import Clip, VideoFile
from .frames import FrameReader
from .images import as_rgb
from .timeline import ROUNDING, read_timeline
from .webp import frame_times, is_webp, plain_webp

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

Admit = Callable[[tuple[int, int], list[float]], None]
_LEADING = 0.25  # seconds; even a cut at a keyframe may keep a few frames that are built on the part before it


def sample(
    video: Clip | VideoFile | Path | str, max_frames: int, max_pixels: int, admit: Admit = lambda *_: None
) -> Clip:
    """At most `max_frames` frames, evenly spread in time. A file's times count from the start of its trim.

    `admit` gets the size and the times of the frames before they are decoded, and may raise.
    """
    if isinstance(video, Clip):
        return _sample_clip(video, max_frames, max_pixels, admit)
    if isinstance(video, Path | str):
        video = VideoFile(video)
    if not isinstance(video, VideoFile):
        raise FoveaError(f"A video must be a file's path, not {type(video).__name__}.")
    if not (video.start >= 0 and video.duration >= 0):
        raise FoveaError("The start and the duration of a video's trim cannot be negative.")
    try:
        import av
    except ImportError as error:
        raise FoveaError("Reading a video needs PyAV: pip install av") from error
    try:
        with _file(video) as file:
            animation = is_webp(file.read(12))  # which FFmpeg does not decode
        return (_sample_webp if animation else _sample_file)(video, max_frames, max_pixels, admit)
    except FileNotFoundError:
        raise FoveaError(f"There is no file {video.source}. Check the path.") from None
    except (av.FFmpegError, OSError, ValueError, EOFError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FoveaError(
            f"{_named(video)} cannot be read: {reason}. Check it in a player, or save it again as MP4."
        ) from error


def _named(video: VideoFile) -> str:
    return "The video" if isinstance(video.source, BytesIO) else f"The video {Path(video.source).name}"


def _sample_clip(clip: Clip, max_frames: int, max_pixels: int, admit: Admit) -> Clip:
    if not clip.frames or len(clip.frames) != len(clip.times):
        raise FoveaError(f"A clip needs frames and a time for each, not {len(clip.frames)} and {len(clip.times)}.")
    if not all(map(math.isfinite, clip.times)) or any(a >= b for a, b in pairwise(clip.times)):
        raise FoveaError("The times of a clip's frames must rise. Check the frame rate.")
    chosen = _spread(clip.times, max_frames)
    size = _fitted(*as_rgb(clip.frames[chosen[0]]).size, max_pixels)
    times = [clip.times[index] for index in chosen]
    admit(size, times)
    frames = []
    for index in chosen:
        check_cancelled()
        frames.append(as_rgb(clip.frames[index]).resize(size))
    return Clip(frames, times)


def _sample_webp(video: VideoFile, max_frames: int, max_pixels: int, admit: Admit) -> Clip:
    with _file(video) as file:
        data = plain_webp(file.read())
    times = frame_times(data)
    start, wanted = _chosen(video, times, max_frames)
    stamps = [_since(start, time) for time in wanted]
    frames: list[Image.Image] = []
    with Image.open(BytesIO(data), formats=["WEBP"]) as animation:
        admit(_fitted(*animation.size, max_pixels), stamps)
        for index in range(times.index(wanted[-1]) + 1):  # each is drawn over the one before
            check_cancelled()
            animation.seek(index)
            animation.load()
            if times[index] == wanted[len(frames)]:
                frame = as_rgb(animation)
                frames.append(frame.resize(_fitted(*frame.size, max_pixels)))
    return Clip(frames, stamps)


def _sample_file(video: VideoFile, max_frames: int, max_pixels: int, admit: Admit) -> Clip:
    with _opened(video) as (container, stream):
        timeline = read_timeline(container, stream, _end(video))
        aspect, stored = float(stream.sample_aspect_ratio or 1), stream.codec_context
        start, wanted = _chosen(video, timeline.times, max_frames)
        size = _fitted(round(stored.width * aspect), stored.height, max_pixels)
    admit(size, [_since(start, time) for time in wanted])
    for careful in (False, True):
        frames: list[Image.Image] = []
        stamps = []
        with _opened(video) as (container, stream):
            reader = FrameReader(container, stream, timeline, careful)
            for time, frame in reader.frames_at(wanted):
                if start - ROUNDING <= time < _end(video) - ROUNDING:
                    image = _as_shown(frame, aspect, max_pixels)
                    frames.append(image.resize(frames[0].size) if frames else image)  # a recorded call changes its size
                    stamps.append(_since(start, time))
        if not reader.damaged:
            break
    if not frames:
        raise ValueError("none of its frames can be decoded")
    notes, times, declared = [], timeline.times, timeline.declared_end
    # The last frame may be shown for as long as any other.
    reached = times[-1] + max((later - time for time, later in pairwise(times)), default=0)
    if reached + 1 < 0.9 * min(declared, _end(video)):
        notes.append(f"{_named(video)} may be truncated: its images end at {reached:.0f} of its {declared:.0f} s.")
    if reader.damaged:
        notes.append(
            f"{_named(video)} is damaged at about {min(reader.damaged):.1f} s, so the nearest good frames were taken. "
            "Check it in a player."
        )
    elif start + stamps[0] > wanted[0] + _LEADING:
        notes.append(
            f"{_named(video)} cannot be decoded before {start + stamps[0]:.1f} s, so it is read from there. "
            "It was cut between keyframes, or its start is damaged."
        )
    return Clip(frames, stamps, notes)


def _chosen(video: VideoFile, times: list[float], max_frames: int) -> tuple[float, list[float]]:
    """The start of the trim, and the times of the frames to take from it."""
    start = max(times[0], video.start) if video.start else times[0]
    inside = times[bisect_left(times, start - ROUNDING) : bisect_left(times, _end(video) - ROUNDING)]
    if not inside:
        raise FoveaError(
            f"The trim from {video.start:g} s holds no frame of the video, which is read from {times[0]:g} to "
            f"{times[-1]:g} s. Move the trim, or make it longer."
        )
    return start, [inside[index] for index in _spread(inside, max_frames)]


def _end(video: VideoFile) -> float:
    return video.start + video.duration if video.duration else math.inf


def _since(start: float, time: float) -> float:
    return max(0.0, round(time - start, 6))


def _file(video: VideoFile) -> BinaryIO:
    return BytesIO(video.source.getvalue()) if isinstance(video.source, BytesIO) else open(video.source, "rb")


@contextmanager
def _opened(video: VideoFile) -> Iterator[tuple[InputContainer, VideoStream]]:
    import av

    # FFmpeg gets an open file and no protocol, so that neither a name nor a playlist can send it anywhere else.
    with (
        _file(video) as file,
        av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
    ):
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise ValueError("it holds no images")
        yield container, stream


def _spread(times: Sequence[float], count: int) -> list[int]:
    """Indices of `count` different frames, as near as they come to even steps from the first to the last."""
    if len(times) <= count:
        return list(range(len(times)))
    chosen: list[int] = []
    for step in range(count):
        time = times[0] + (times[-1] - times[0]) * (step / (count - 1) if count > 1 else 0.5)
        after = bisect_left(times, time, 1, len(times) - 1)
        nearest = after if times[after] - time < time - times[after - 1] else after - 1
        chosen.append(min(max(nearest, chosen[-1] + 1 if chosen else 0), len(times) - count + step))
    return chosen


def _as_shown(frame: VideoFrame, pixel_aspect: float, max_pixels: int) -> Image.Image:
    width, height = _fitted(round(frame.width * pixel_aspect), frame.height, max_pixels)
    if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        # On white first, or resizing would mix hidden colours into the edges.
        image = as_rgb(Image.fromarray(frame.to_ndarray(format="rgba"))).resize((width, height))
    else:
        image = frame.reformat(width, height, "rgb24", interpolation="BICUBIC").to_image()
    return image.rotate(frame.rotation, expand=True)  # phones store the sensor's frame and an angle


def _fitted(width: int, height: int, max_pixels: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(max_pixels / max(1, width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))
