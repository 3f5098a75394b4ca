"""ComfyUI's IMAGE, VIDEO and AUDIO as the engine takes them, and images back."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from typing import Any

import numpy as np
import torch
from comfy_api.latest import Input, InputImpl
from PIL import Image

from ..engine.request import Audio, Clip, VideoFile
from ..errors import FoveaError

_STRIP = 16  # rows at a time, since fresh memory for a whole image costs more than the arithmetic


class LazyImages(Sequence[Image.Image]):
    """The frames of IMAGE batches. Each is converted when it is read, so a long batch costs no memory."""

    def __init__(self, frames: Iterable[torch.Tensor]) -> None:
        self._frames = list(frames)

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [(frame.shape[1], frame.shape[0]) for frame in self._frames]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyImages(self._frames[index])
        values = self._frames[index].detach().float().cpu().numpy()
        low, high = values.min(), values.max()
        if np.isnan(high):
            raise FoveaError("An image holds NaN in place of pixels. Mend the node that made it (often a VAE in fp16).")
        pixels = np.empty(values.shape, np.uint8)
        for top in range(0, len(values), _STRIP):
            strip = values[top : top + _STRIP] * 255 + 0.5
            pixels[top : top + _STRIP] = strip if low >= 0 and high <= 1 else strip.clip(0, 255)  # the slowest part
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def frames_of(images: torch.Tensor | None) -> list[torch.Tensor]:
    if images is None:
        return []
    if images.ndim != 4 or not images.numel() or images.shape[-1] > 4:
        raise FoveaError(
            f"An IMAGE of shape {tuple(images.shape)} came in. It must be (images, height, width, 1 to 4 channels), "
            "and not empty: look at the node that made it."
        )
    return list(images)


def clip_of(frames: list[torch.Tensor], fps: float) -> Clip:
    return Clip(LazyImages(frames), [index / fps for index in range(len(frames))])


def video_of(video: Input.Video) -> Clip | VideoFile:
    if isinstance(video, InputImpl.VideoFromComponents):  # already in memory, and its stream would be lossy
        return clip_of(frames_of(video.get_components().images), float(video.get_frame_rate()))
    source = video.get_stream_source()
    if video.get_dimensions() == InputImpl.VideoFromFile(source).get_dimensions():
        return VideoFile(source, *video.get_active_trim_window())
    # Newer versions of ComfyUI apply a crop only as they read or save.
    cropped = BytesIO()
    video.save_to(cropped)
    cropped.seek(0)
    return VideoFile(cropped)


def audio_of(audio: Input.Audio) -> Audio:
    waveform = audio["waveform"]
    if len(waveform) != 1:
        raise FoveaError(f"`audio` holds a batch of {len(waveform)} audio. Connect one at a time.")
    return Audio(waveform[0].float().cpu().numpy(), int(audio["sample_rate"]))


def batch_of(images: Iterable[Image.Image]) -> torch.Tensor:
    """An IMAGE from RGB images of one size, or a MASK from grey ones."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])) / 255
