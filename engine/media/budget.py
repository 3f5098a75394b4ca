"""Turns the pixel budget into what a processor understands. The families refine it."""

import math
from collections.abc import Sequence
from typing import Any

from PIL.Image import Image, Resampling
from torch import Tensor

from ..request import Request

Size = tuple[int, int]  # width and height
Frames = tuple[Tensor, Sequence[float]]  # (frames, 3, height, width), and their times

MEGAPIXEL = 1024 * 1024
FRAME_SHARE = 4  # a video frame gets a quarter of the budget: at the default, Gemma 4's own 70 tokens


class Budget:
    """For a processor that Fovea does not know: it gets no more than the budget, and may resize again."""

    takes_video = False  # otherwise frames go in as images, each after its time
    planar_patches = False  # each patch is a row that holds its channels one after another
    most_frames = math.inf  # by its maker's guide
    resizes_on_gpu = True
    side = 0  # of one token's square, where an image is a plain run of placeholders
    needs = ""  # an attribute of the image processors that it understands

    def __init__(self, processor: Any, pixels: int) -> None:
        self.processor = processor
        self.pixels = pixels
        self.frame_pixels = pixels // FRAME_SHARE

    def seen(self, size: Size, pixels: int) -> Size:
        """The size at which the model sees an image."""
        scale = min(1.0, math.sqrt(pixels / math.prod(size)))
        return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))

    def tokens(self, seen: Size) -> int:
        return math.prod(seen) // 32**2

    def clip_tokens(self, seen: Size, frames: int) -> int:
        return frames * self.tokens(seen)

    def fitted(self, image: Image, pixels: int) -> Image:
        """What the processor is given. Where it can be told the budget, it does the resizing, as in training."""
        return resized(image, self.seen(image.size, pixels))

    def fitted_frame(self, frame: Image) -> Image:
        return self.fitted(frame, self.frame_pixels)

    def image_options(self) -> dict[str, Any]:
        return {}

    def outline(self, sizes: list[Size]) -> dict[str, Any]:
        """What the processor reads of its image processor's result, to write placeholders for images of these sizes."""
        return {}

    def video_options(self) -> dict[str, Any]:
        return {}

    def with_videos(self, text: str, clips: list[Frames]) -> tuple[str, list[Frames]]:
        """The rendered prompt and its videos, as the processor needs them."""
        return text, clips

    def time_line(self, times: Sequence[float]) -> str:
        """Text to follow a video whose own markup does not give its times."""
        return ""

    def stamps(self, times: Sequence[float]) -> list[str]:
        """The text that gives a video's times. Beside small frames, it takes more tokens than they do."""
        return [f"Frame at {time:.2f} s:" for time in times]

    def notes(self) -> list[str]:
        if self.pixels <= Request.max_megapixels * MEGAPIXEL:
            return []
        return ["This model's processor chooses its own image size, so a larger max_megapixels may add no detail."]


def resized(image: Image, size: Size, resampling: Resampling = Resampling.BICUBIC) -> Image:
    return image if image.size == size else image.resize(size, resampling, reducing_gap=3)


def reduced(image: Image, seen: Size) -> Image:
    """A huge image at a whole fraction of its size, still well above what is seen of it."""
    factor = min(side // (2 * wanted) for side, wanted in zip(image.size, seen, strict=True))
    return image.reduce(factor) if factor > 1 else image
