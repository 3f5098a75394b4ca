"""Reads the images, videos and audio of a conversation, and lays them out for the processor."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from ...errors import FoveaError
from ..limits import MAX_VIDEO_MEGAPIXELS
from ..media.audio import as_heard
from ..media.budget import MEGAPIXEL, Budget, Frames, Size
from ..media.images import as_rgb
from ..media.video import sample
from ..request import Request

Part = dict[str, str]  # of a message, in the form that chat templates read

_TICKS = 1000  # processors want frame numbers and a rate; at this rate, any time has a number


@dataclass(frozen=True)
class Scaling:
    """The processor's last steps, left to the device: an image then takes an eighth of the bytes to make and copy."""

    mean: Tensor
    spread: Tensor
    repeats: int  # Qwen's patches span two frames, so an image stands in each of them twice

    @classmethod
    def of(cls, processor: Any, repeats: int) -> "Scaling":
        mean, spread = (torch.tensor(values).view(3, 1, 1) for values in (processor.image_mean, processor.image_std))
        return cls(mean * (1 / processor.rescale_factor), spread * (1 / processor.rescale_factor), repeats)

    def applied(self, patches: Tensor) -> Tensor:
        channels = patches.unflatten(1, (3, 1, -1)).expand(-1, -1, self.repeats, -1)
        return (channels - self.mean.to(patches.device)).div_(self.spread.to(patches.device)).flatten(1)


class Media:
    """`check_room(tokens)` raises when that many do not fit, so that an overfull prompt is refused early."""

    def __init__(self, budget: Budget, check_room: Callable[[int], None], compact: bool) -> None:
        self._budget = budget
        self._check_room = check_room
        self._compact = compact and budget.planar_patches
        self._digest = hashlib.sha256(str(budget.pixels).encode())
        self._images: list[Tensor] = []
        self._clips: list[Frames] = []
        self._audios: list[np.ndarray] = []
        self._tokens = 0
        self.frames = 0
        self.notes: list[str] = []
        self.unscaled: dict[str, Scaling] = {}
        self.seen_sizes: list[Size] = []

    def images_of(self, request: Request) -> list[Part]:
        budget = self._budget
        for source in request.images:
            image = budget.fitted(as_rgb(source, max(budget.pixels, MEGAPIXEL)), budget.pixels)
            self._images.append(self._pixels([image])[0])
            self.seen_sizes.append(budget.seen(image.size, budget.pixels))
            self._count(1, budget.tokens(self.seen_sizes[-1]))
        return [{"type": "image"} for _ in request.images]

    def video_of(self, request: Request) -> list[Part]:
        if request.video is None:
            return []
        budget = self._budget
        if request.max_frames * budget.frame_pixels > MAX_VIDEO_MEGAPIXELS * MEGAPIXEL:
            raise FoveaError(
                f"The frames of a video may hold {MAX_VIDEO_MEGAPIXELS} megapixels in all. "
                "Lower max_frames or max_megapixels."
            )
        # A model with one image size may see more of a frame than the budget asks.
        square = budget.seen((4096, 4096), budget.frame_pixels)
        clip = sample(request.video, request.max_frames, max(budget.frame_pixels, square[0] * square[1]))
        seen = budget.seen(clip.frames[0].size, budget.frame_pixels)
        self._count(len(clip.frames), budget.clip_tokens(seen, len(clip.frames)))
        self.notes += clip.notes
        if len(clip.frames) > budget.most_frames:
            self.notes.append(f"This model is made for videos of up to {budget.most_frames} frames. Lower max_frames.")
        frames = [budget.fitted_frame(frame) for frame in clip.frames]
        if budget.takes_video:
            self._clips.append((self._pixels(frames, "video"), clip.times))
            line = budget.time_line(clip.times)
            return [{"type": "video"}, *([text_part(line)] if line else [])]
        self._images.extend(self._pixels(frames))
        return [part for time in clip.times for part in (text_part(f"Frame at {time:.2f} s:"), {"type": "image"})]

    def audio_of(self, request: Request) -> list[Part]:
        if request.audio is None:
            return []
        processor = self._budget.processor
        longest = processor.audio_seq_length * processor.audio_ms_per_token / 1000
        self._audios.append(as_heard(request.audio, processor.feature_extractor.sampling_rate, longest))
        return [{"type": "audio"}]

    def arguments(self, text: str) -> dict[str, Any]:
        """The keywords of the processor's call, for the rendered conversation."""
        processor = self._budget.processor
        arguments: dict[str, Any] = {}
        if self._images:
            options = self._budget.image_options() | self._layout("pixel_values", processor.image_processor)
            arguments |= {"images": [self._images], "images_kwargs": options}
        if self._clips:
            text, clips = self._budget.with_videos(text, self._clips)
            options = self._budget.video_options() | self._layout("pixel_values_videos", processor.video_processor)
            options |= {"do_sample_frames": False, "video_metadata": [_metadata(times) for _, times in clips]}
            arguments |= {"videos": [pixels for pixels, _ in clips], "videos_kwargs": options}
        if self._audios:
            arguments |= {"audio": self._audios, "audio_kwargs": {"padding": "longest", "return_tensors": "pt"}}
        return arguments | {"text": [text]}

    def key(self) -> str:
        """The same for any two prompts that give the vision encoder the same pixels."""
        return self._digest.hexdigest() if self.frames else ""

    def _pixels(self, frames: list[Image], role: str = "images") -> Tensor:
        """(frames, 3, height, width). Pillow is slow to hand over its pixels, so the digest shares this one copy."""
        # Cutting patches out of whole planes is over twice as fast as out of interleaved channels.
        planes = [np.frombuffer(frame.tobytes("raw", band), np.uint8) for frame in frames for band in "RGB"]
        pixels = np.stack(planes).reshape(len(frames), 3, frames[0].height, frames[0].width)
        self._digest.update(repr((role, pixels.shape)).encode())
        self._digest.update(pixels.data)
        return torch.from_numpy(pixels)

    def _layout(self, name: str, processor: Any) -> dict[str, Any]:
        options: dict[str, Any] = {"input_data_format": "channels_first", "return_tensors": "pt"}
        if self._compact and processor.do_rescale and processor.do_normalize:
            still = name == "pixel_values"
            self.unscaled[name] = Scaling.of(processor, processor.temporal_patch_size if still else 1)
            options |= {"do_rescale": False, "do_normalize": False} | ({"temporal_patch_size": 1} if still else {})
        return options

    def _count(self, frames: int, tokens: int) -> None:
        self.frames += frames
        self._tokens += tokens
        self._check_room(self._tokens)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def _metadata(times: Sequence[float]) -> VideoMetadata:
    count = len(times)
    step = (times[-1] - times[0]) / (count - 1) if count > 1 else 1.0
    numbers = [round(time * _TICKS) for time in times]
    return VideoMetadata(total_num_frames=max(1, round(count * step * _TICKS)), fps=_TICKS, frames_indices=numbers)
