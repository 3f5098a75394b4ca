"""Decodes the frames that are wanted of a video, and takes the nearest good one for a frame that is damaged."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .timeline import ROUNDING, Timeline, is_stamped, packets, seconds

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

    Timed = tuple[float, VideoFrame]

_EXACT_SEEKING = ("mov", "matroska")  # MP4 and WebM too; other containers may land past the frame that was asked for
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency
_RHYTHM = 0.75  # of the last step between frames; a packet that is due sooner holds only half of one
_LONGEST_AVOIDED = 2  # seconds after damage; a clip may have no further keyframe, and a player shows the rest too


class FrameReader:
    """A quick reader ends at the first damage. A `careful` one goes round it, without threads, which report it late."""

    def __init__(self, container: InputContainer, stream: VideoStream, timeline: Timeline, careful: bool) -> None:
        self.damaged: list[float] = []  # times
        self._container, self._stream, self._timeline, self._careful = container, stream, timeline, careful
        self._decoder = _decoder_of(stream)
        if careful:
            self._decoder.thread_count = 1
        else:
            self._decoder.thread_type = "AUTO"

    def frames_at(self, wanted: list[float]) -> Iterator[Timed]:
        keyframes = self._timeline.keyframes
        seekable = self._container.format.name.startswith(_EXACT_SEEKING)
        good, given = self._good(keyframes[0] if keyframes else math.inf), -math.inf
        before: Timed | None = None
        after: Timed | None = None
        for time in wanted:
            if time <= given + ROUNDING:  # a later frame stood in for an earlier one
                continue
            start = bisect_right(keyframes, time) - 1 - self._careful  # the nearest good frame may precede its keyframe
            if seekable and start > 0 and keyframes[start] > (after[0] if after else -math.inf):
                self._container.seek(round(keyframes[start] / (self._stream.time_base or 1)), stream=self._stream)
                self._decoder.flush_buffers()
                # Some keyframes only begin to refresh the image. A careful reader starts early enough for that.
                good, after = self._good(math.inf if self._careful else keyframes[start]), None
            while not (after and after[0] >= time - ROUNDING) and (following := next(good, None)):
                before, after = after, following
            if self.damaged and not self._careful:
                return
            if unused := [each for each in (before, after) if each and each[0] > given]:
                given, frame = min(unused, key=lambda each: abs(each[0] - time))
                yield given, frame

    def _good(self, first: float) -> Iterator[Timed]:
        """The frame at `first` is due. Frames are built on earlier ones, so damage lasts until the next keyframe."""
        times, previous, step, due = self._timeline.times, -math.inf, 0.0, first
        damage, suspects_from = -math.inf, math.inf
        for time, frame, sent in self._decoded():
            # Some decoders drop a frame without a word.
            lost = frame is not None and due < time - ROUNDING and due - previous > _RHYTHM * step
            if lost:
                self.damaged.append(due)
                damage, suspects_from = max(damage, due), min(suspects_from, due)
            if frame is None or frame.is_corrupt:
                self.damaged.append(time)
                damage, suspects_from = max(damage, time), min(suspects_from, sent)
            elif time > damage and (frame.key_frame or time > damage + _LONGEST_AVOIDED):
                suspects_from = math.inf
            if self.damaged and not self._careful:
                return
            if frame is not None and time > previous:
                later = bisect_right(times, time + ROUNDING)
                step = time - previous if step else seconds(self._stream, None, 1)
                previous, due = time, times[later] if later < len(times) else math.inf
                if time < suspects_from:
                    yield time, frame
        if due < math.inf and due - previous > _RHYTHM * step:
            self.damaged.append(due)

    def _decoded(self) -> Iterator[tuple[float, VideoFrame | None, float]]:
        """Each frame, or None for a packet that cannot be decoded, with its time and the earliest that it can spoil."""
        from av import FFmpegError

        stream, times, stamped = self._stream, self._timeline.times, is_stamped(self._container)
        number, failed, whole, begun = -1, -1, -math.inf, False
        for place, packet in enumerate(packets(self._container, stream)):
            if not stamped and packet.size:
                packet.pts = packet.dts = place  # a frame gets its own packet's pts, and the dts of the latest
            time = seconds(stream, packet.pts, place) if stamped else times[min(place, len(times) - 1)]
            begun |= packet.is_keyframe  # a recording may start between keyframes
            try:
                frames = self._decoder.decode(packet)
            except FFmpegError:
                if begun:
                    failed, time = place, time if packet.size else times[-1]
                    # Frames are stored after those that they are built on, so the ones between these two come later.
                    yield time, None, min(time, whole + ROUNDING) if stamped else -math.inf
                continue
            whole = max(whole, time)
            for frame in frames:
                number += 1
                if not stamped and frame.dts is not None:  # counting alone would miss the frames that were lost
                    number = max(number, frame.dts - self._decoder.reorder_depth)
                time = seconds(stream, frame.pts, number) if stamped else times[min(number, len(times) - 1)]
                if stamped or frame.pts > failed:  # else it was held back across the damage, and its time is unsure
                    yield time, frame, time


def _decoder_of(stream: VideoStream) -> Any:
    from av import CodecContext

    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    name = _ALPHA_DECODERS.get(stream.codec_context.name) if has_alpha else None
    return CodecContext.create(name, "r") if name else stream.codec_context
