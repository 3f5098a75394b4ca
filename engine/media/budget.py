"""Turns the pixel budget into what each family's processor understands."""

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


def budget_for(processor: Any, model_type: str, megapixels: float) -> "Budget":
    images = processor.image_processor
    kind = Budget
    if model_type.startswith("qwen") and hasattr(images, "merge_size"):
        kind = QwenBudget
    elif hasattr(images, "max_soft_tokens"):
        kind = SoftTokenBudget
    elif model_type in ("idefics3", "smolvlm"):
        kind = TileBudget
    elif model_type in ("gemma3", "paligemma"):
        kind = FixedBudget
    return kind(processor, round(megapixels * MEGAPIXEL))


class Budget:
    """For a processor that Fovea does not know: it gets no more than the budget, and may resize again."""

    takes_video = False  # otherwise frames go in as images, each after its time
    planar_patches = False  # each patch is a row that holds its channels one after another
    most_frames = math.inf  # by its maker's guide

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
        return _resized(image, self.seen(image.size, pixels))

    def fitted_frame(self, frame: Image) -> Image:
        return self.fitted(frame, self.frame_pixels)

    def image_options(self) -> dict[str, Any]:
        return {}

    def video_options(self) -> dict[str, Any]:
        return {}

    def with_videos(self, text: str, clips: list[Frames]) -> tuple[str, list[Frames]]:
        """The rendered prompt and its videos, as the processor needs them."""
        return text, clips

    def time_line(self, times: Sequence[float]) -> str:
        """Text to follow a video whose own markup does not give its times."""
        return ""

    def notes(self) -> list[str]:
        if self.pixels <= Request.max_megapixels * MEGAPIXEL:
            return []
        return ["This model's processor chooses its own image size, so a larger max_megapixels may add no detail."]


class FixedBudget(Budget):
    """Gemma 3 and PaliGemma see every image as one square."""

    def seen(self, size: Size, pixels: int) -> Size:
        square = self.processor.image_processor.size
        return square["width"], square["height"]

    def tokens(self, seen: Size) -> int:
        return int(self.processor.image_seq_length)

    def fitted(self, image: Image, pixels: int) -> Image:
        return _reduced(image, self.seen(image.size, pixels))

    def notes(self) -> list[str]:
        if self.pixels == Request.max_megapixels * MEGAPIXEL:
            return []
        width, height = self.seen((1, 1), self.pixels)
        return [f"max_megapixels has no effect: this model sees every image at {width}x{height}."]


class TileBudget(Budget):
    """SmolVLM sees an overview and, if a square grid fits in the budget beside it, tiles."""

    def __init__(self, processor: Any, pixels: int) -> None:
        super().__init__(processor, pixels)
        self.tile = processor.image_processor.max_image_size["longest_edge"]
        self.most_across = max(1, processor.image_processor.size["longest_edge"] // self.tile)

    def seen(self, size: Size, pixels: int) -> Size:
        across = math.isqrt(max(1, pixels // self.tile**2 - 1))
        across = min(across, self.most_across, math.ceil(max(size) / self.tile))
        columns, rows = (math.ceil(across * side / max(size)) for side in size)
        return columns * self.tile, rows * self.tile

    def tokens(self, seen: Size) -> int:
        tiles = math.prod(seen) // self.tile**2
        return int(self.processor.image_seq_len) * (tiles + (tiles > 1))

    def fitted(self, image: Image, pixels: int) -> Image:
        return _resized(image, self.seen(image.size, pixels), Resampling.LANCZOS)

    def image_options(self) -> dict[str, Any]:
        return {"do_resize": False, "do_image_splitting": True}

    def notes(self) -> list[str]:
        return []


class SoftTokenBudget(Budget):
    """Gemma 4 scales every image, up or down, to fill one of five token counts."""

    takes_video = True
    most_frames = 60
    COUNTS = (70, 140, 280, 560, 1120)

    def __init__(self, processor: Any, pixels: int) -> None:
        super().__init__(processor, pixels)
        self.patch, self.pooling = processor.image_processor.patch_size, processor.image_processor.pooling_kernel_size
        self.token_pixels = (self.patch * self.pooling) ** 2

    def seen(self, size: Size, pixels: int) -> Size:
        from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

        patches = self._count(pixels) * self.pooling**2
        height, width = get_aspect_ratio_preserving_size(size[1], size[0], self.patch, patches, self.pooling)
        return width, height

    def tokens(self, seen: Size) -> int:
        return int(math.prod(seen) // self.token_pixels)

    def fitted(self, image: Image, pixels: int) -> Image:
        return _reduced(image, self.seen(image.size, pixels))

    def image_options(self) -> dict[str, Any]:
        return {"max_soft_tokens": self._count(self.pixels)}

    def video_options(self) -> dict[str, Any]:
        return {"max_soft_tokens": self._count(self.frame_pixels)}

    def with_videos(self, text: str, clips: list[Frames]) -> tuple[str, list[Frames]]:
        # The processor cannot stack videos of different lengths. Frame by frame, it writes the very same prompt.
        token = self.processor.video_token
        first, *rest = text.split(token)
        runs = (" ".join([token] * len(times)) + after for (_, times), after in zip(clips, rest, strict=True))
        singles: list[Frames] = [(pixels[i : i + 1], [time]) for pixels, times in clips for i, time in enumerate(times)]
        return first + "".join(runs), singles

    def notes(self) -> list[str]:
        least = self.COUNTS[0] * self.token_pixels
        if self.pixels >= least:
            return []
        return [f"max_megapixels was raised to {least / MEGAPIXEL:.2f}, the least that this model takes."]

    def _count(self, pixels: int) -> int:
        return max((count for count in self.COUNTS if count * self.token_pixels <= pixels), default=self.COUNTS[0])


class QwenBudget(Budget):
    """Qwen keeps an image's size, rounded to whole tokens, between a least and a most number of pixels."""

    takes_video = planar_patches = True
    LONGEST_STRIP = 200  # times its breadth; the processor refuses more

    def __init__(self, processor: Any, pixels: int) -> None:
        super().__init__(processor, pixels)
        images = processor.image_processor
        self.side = images.patch_size * images.merge_size
        self.least = images.size["shortest_edge"]
        self.stamps_frames = hasattr(processor, "vision_start_token")  # from Qwen3-VL on

    def seen(self, size: Size, pixels: int) -> Size:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        width, height = self._broadened(size)
        height, width = smart_resize(height, width, self.side, self._least(pixels), pixels)
        return width, height

    def tokens(self, seen: Size) -> int:
        return int(math.prod(seen) // self.side**2)

    def clip_tokens(self, seen: Size, frames: int) -> int:
        return math.ceil(frames / self.processor.video_processor.temporal_patch_size) * self.tokens(seen)

    def fitted(self, image: Image, pixels: int) -> Image:
        image = _reduced(image, self.seen(image.size, pixels))
        return _resized(image, self._broadened(image.size))

    def fitted_frame(self, frame: Image) -> Image:
        return _resized(frame, self.seen(frame.size, self.frame_pixels))

    def image_options(self) -> dict[str, Any]:
        return {"size": {"shortest_edge": self._least(self.pixels), "longest_edge": self.pixels}}

    def video_options(self) -> dict[str, Any]:
        return {"do_resize": False, "cap_pixels_per_frame": False}

    def with_videos(self, text: str, clips: list[Frames]) -> tuple[str, list[Frames]]:
        if self.stamps_frames:  # each stamped pair gets its own brackets; transformers 5.17 leaves the outer ones too
            token = self.processor.video_token
            text = text.replace(self.processor.vision_start_token + token + self.processor.vision_end_token, token)
        return text, clips

    def time_line(self, times: Sequence[float]) -> str:
        if self.stamps_frames:
            return ""
        return f"The frames of this video are at {', '.join(f'{time:.2f}' for time in times)} seconds.\n"

    def notes(self) -> list[str]:
        return []

    def _least(self, pixels: int) -> int:
        return int(max(1, min(self.least, pixels // 2)))  # enlarging rounds up, so it aims well under the budget

    def _broadened(self, size: Size) -> Size:
        breadth = math.ceil(max(size) / self.LONGEST_STRIP)
        return max(size[0], breadth), max(size[1], breadth)


def _resized(image: Image, size: Size, resampling: Resampling = Resampling.BICUBIC) -> Image:
    return image if image.size == size else image.resize(size, resampling, reducing_gap=3)


def _reduced(image: Image, seen: Size) -> Image:
    """A huge image at a whole fraction of its size, still well above what is seen of it."""
    factor = min(side // (2 * wanted) for side, wanted in zip(image.size, seen, strict=True))
    return image.reduce(factor) if factor > 1 else image
