"""Picks frames from a video, each with its true time, without holding the whole clip in memory."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from ...errors import FoveaError
from ..request import Clip, VideoFile
from .images import as_rgb

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

_EXACT_SEEKING = ("mov", "matroska")  # MP4 and WebM too; other containers may land past the frame that was asked for
_UNSTAMPED = ("avi", "h264", "hevc")  # these store frames in decoding order, without the time of showing
_ROUNDING = 1e-6  # seconds


def sample(video: Clip | VideoFile | Path | str, max_frames: int, max_pixels: int) -> Clip:
    """At most `max_frames` frames, evenly spread in time. A file's times count from the start of its trim."""
    if isinstance(video, Clip):
        return _sample_clip(video, max_frames, max_pixels)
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
        return _sample_file(video, max_frames, max_pixels)
    except FileNotFoundError:
        raise FoveaError(f"There is no file {video.source}. Check the path.") from None
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FoveaError(
            f"{_named(video)} cannot be read: {reason}. Check it in a player, or save it again as MP4."
        ) from error


def _named(video: VideoFile) -> str:
    return "The video" if isinstance(video.source, BytesIO) else f"The video {Path(video.source).name}"


def _sample_clip(clip: Clip, max_frames: int, max_pixels: int) -> Clip:
    if not clip.frames or len(clip.frames) != len(clip.times):
        raise FoveaError(f"A clip needs frames and a time for each, not {len(clip.frames)} and {len(clip.times)}.")
    if not all(map(math.isfinite, clip.times)) or any(a >= b for a, b in pairwise(clip.times)):
        raise FoveaError("The times of a clip's frames must rise. Check the frame rate.")
    chosen = _spread(clip.times, max_frames)
    frames = [as_rgb(clip.frames[index]) for index in chosen]
    size = _fitted(*frames[0].size, max_pixels)
    return Clip([frame.resize(size) for frame in frames], [clip.times[index] for index in chosen])


def _sample_file(video: VideoFile, max_frames: int, max_pixels: int) -> Clip:
    end = video.start + video.duration if video.duration else math.inf
    with _opened(video) as (container, stream):
        declared = _declared_end(container, stream)  # before reading, which corrects it
        times, keyframes = _timeline(container, stream, end)
    start = max(times[0], video.start) if video.start else times[0]
    inside = times[bisect_left(times, start - _ROUNDING) : bisect_left(times, end - _ROUNDING)]
    if not inside:
        raise FoveaError(
            f"The trim from {video.start:g} s holds no frame of the video, which is read from {times[0]:g} to "
            f"{times[-1]:g} s. Move the trim, or make it longer."
        )
    wanted = [inside[index] for index in _spread(inside, max_frames)]
    frames: list[Image.Image] = []
    stamps = []
    with _opened(video) as (container, stream):
        stream.thread_type = "AUTO"
        for time, frame in _frames_at(container, stream, wanted, keyframes):
            image = _as_shown(frame, float(stream.sample_aspect_ratio or 1), max_pixels)
            frames.append(image.resize(frames[0].size) if frames else image)  # a recorded call changes its size
            stamps.append(max(0.0, round(time - start, 6)))
    if not frames:
        raise ValueError("none of its frames can be decoded")
    # The last frame may be shown for as long as any other.
    reached = times[-1] + max((later - time for time, later in pairwise(times)), default=0)
    if reached + 1 < 0.9 * min(declared, end):
        cut = f"{_named(video)} may be truncated: its images end at {reached:.0f} of its {declared:.0f} s."
        return Clip(frames, stamps, [cut])
    return Clip(frames, stamps)


def _declared_end(container: InputContainer, stream: VideoStream) -> float:
    if container.format.name == "avi" and stream.average_rate:  # FFmpeg fits an AVI's duration to its size
        return float(stream.frames / stream.average_rate)
    if stream.duration and stream.time_base:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    return (container.duration or 0) / 1_000_000


@contextmanager
def _opened(video: VideoFile) -> Iterator[tuple[InputContainer, VideoStream]]:
    import av

    # FFmpeg gets an open file and no protocol, so that neither a name nor a playlist can send it anywhere else.
    with (
        BytesIO(video.source.getvalue()) if isinstance(video.source, BytesIO) else open(video.source, "rb") as file,
        av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
    ):
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise ValueError("it holds no images")
        yield container, stream


def _timeline(container: InputContainer, stream: VideoStream, end: float) -> tuple[list[float], list[float]]:
    """The times of the frames up to `end` or further, and of the keyframes to seek to. Nothing is decoded."""
    times: list[float] = []
    keyframes = []
    for packet in container.demux(stream):
        if not packet.size or packet.is_discard:
            continue
        time = _time(container, stream, packet.pts, len(times))
        times.append(time)
        if packet.is_keyframe and container.format.name.startswith(_EXACT_SEEKING):
            keyframes.append(time)
        if time > end + 5:  # frames are stored somewhat out of order
            break
    if not times:
        raise ValueError("it holds no images")
    return sorted(set(times)), keyframes


def _time(container: InputContainer, stream: VideoStream, stamp: int | None, number: int) -> float:
    if stamp is None or stream.time_base is None or container.format.name in _UNSTAMPED:
        return float(number / (stream.guessed_rate or 25))
    return float(stamp * stream.time_base)


def _frames_at(
    container: InputContainer, stream: VideoStream, wanted: list[float], keyframes: list[float]
) -> Iterator[tuple[float, VideoFrame]]:
    decoded = enumerate(container.decode(stream))
    now = -math.inf
    for time in wanted:
        if time <= now:  # a frame was missing, and a later one stood in for it
            continue
        before = bisect_right(keyframes, time) - 1
        if before > 0 and keyframes[before] > now and stream.time_base:
            container.seek(round(keyframes[before] / stream.time_base), stream=stream)
            decoded = enumerate(container.decode(stream))
        last = None
        for number, frame in decoded:
            now = _time(container, stream, frame.pts, number)
            last = now, frame
            if now >= time:
                break
        if last:
            yield last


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
    image = frame.reformat(width, height, "rgb24", interpolation="BICUBIC").to_image()
    return image.rotate(frame.rotation, expand=True)  # phones store the sensor's frame and an angle


def _fitted(width: int, height: int, max_pixels: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(max_pixels / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))
