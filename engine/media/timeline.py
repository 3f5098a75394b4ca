"""When each frame of a video is shown, from its packets alone. Nothing is decoded."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from ..cancellation import check_cancelled

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer

ROUNDING = 1e-6  # seconds
_SLOTTED = ("avi", "mpeg")  # these say when a frame is decoded; when it is shown, .mpg says only of some
_UNSTAMPED = (*_SLOTTED, "h264", "hevc")
_LONGEST_PAUSE = 10  # seconds; as in FFmpeg, a longer one in a stream whose clock may jump is such a jump
_MISPLACED = 1  # seconds; in .mpg, a stamp that goes back by less may belong to a neighbour
_REORDERED = 5  # seconds, by which a frame may be stored out of its turn


@dataclass(frozen=True)
class Timeline:
    times: list[float]
    keyframes: list[float]
    declared_end: float


def read_timeline(container: InputContainer, stream: VideoStream, end: float) -> Timeline:
    """Up to `end`, or further."""
    declared = _declared_end(container, stream)  # before reading, which corrects it
    times: list[float] = []
    keyframes = []
    for packet in packets(container, stream):
        if not packet.size or packet.is_discard:
            continue
        stamp = packet.pts if is_stamped(container) else packet.dts if container.format.name in _SLOTTED else None
        times.append(seconds(stream, stamp, len(times)))
        if packet.is_keyframe:
            keyframes.append(times[-1])
        if times[-1] > end + _REORDERED:
            break
    if not times:
        raise ValueError("it holds no images")
    if not is_stamped(container):
        return Timeline(_without_delay(times, stream.codec_context.reorder_depth), [], declared)
    return Timeline(sorted(set(times)), keyframes, declared)


def is_stamped(container: InputContainer) -> bool:
    return container.format.name not in _UNSTAMPED


def seconds(stream: VideoStream, stamp: int | None, number: int) -> float:
    if stamp is None or stream.time_base is None:
        return float(number / (stream.guessed_rate or 25))
    return float(stamp * stream.time_base)


def packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    """On one clock. Files such as TS can be joined end to end, and then each part brings its own."""
    demuxed = _demuxed(container, stream)
    if container.format.name == "mpeg":
        return _in_rising_slots(demuxed, stream)
    return _without_jumps(demuxed, stream) if _clock_may_jump(container) else demuxed


def _in_rising_slots(demuxed: Iterator[Packet], stream: VideoStream) -> Iterator[Packet]:
    """Small frames share one stamp. FFmpeg leaves the others empty, or guesses them across a joint."""
    shift, before, step = 0, None, 1
    for packet in demuxed:
        step = packet.duration or step
        if before is None:
            shift, before = (packet.pts or 0) - (packet.dts or 0), (packet.pts or 0) - step
        slot = before if packet.dts is None else packet.dts + shift
        if not -_MISPLACED < seconds(stream, slot - before, 0) <= _LONGEST_PAUSE:
            shift, slot = shift + before + step - slot, before + step
        packet.dts = before = slot if slot > before else before + step
        yield packet


def _without_jumps(demuxed: Iterator[Packet], stream: VideoStream) -> Iterator[Packet]:
    shift, step, latest, before = 0, 0, -math.inf, None
    for packet in demuxed:
        if packet.pts is not None and packet.dts is not None:
            pause = 0 if before is None else packet.dts - before
            if 0 <= seconds(stream, pause, 0) <= _LONGEST_PAUSE:
                step = pause
            else:
                shift = int(latest) + (step or packet.duration or 1) - packet.pts
            before = packet.dts
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
            latest = max(latest, packet.pts)
        yield packet


def _demuxed(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    with suppress(IndexError):  # PyAV's, after the last packet, if a new stream turned up on the way
        for packet in container.demux(stream):
            check_cancelled()
            yield packet


def _clock_may_jump(container: InputContainer) -> bool:
    from av.format import Flags

    return Flags.ts_discont in Flags(container.format.flags)


def _without_delay(slots: list[float], delay: int) -> list[float]:
    """A decoder that reorders shows each frame `delay` packets later. The last ones follow at once."""
    if not 0 < delay < len(slots):
        return slots
    step = min(later - slot for slot, later in pairwise(slots))
    shown = [*slots[delay:], *(slots[-1] + step * (extra + 1) for extra in range(delay))]
    return [round(time - shown[0] + slots[0], 9) for time in shown]


def _declared_end(container: InputContainer, stream: VideoStream) -> float:
    if _clock_may_jump(container):  # these declare none, and FFmpeg guesses from the last stamp
        return 0.0
    if container.format.name == "avi" and stream.average_rate:  # FFmpeg fits an AVI's duration to its size
        return float(stream.frames / stream.average_rate)
    if stream.duration and stream.time_base:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    return (container.duration or 0) / 1_000_000
