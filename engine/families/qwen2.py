"""Qwen2, Qwen2-VL and Qwen2.5-VL, and what the later generations keep of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image

from ...patches.attention.patch import Adapters
from ...patches.transformers_internals import smart_resize
from ...patches.vision.qwen import qwen_forward
from ..media.budget import Budget, Frames, Size, reduced, resized
from .family import BoxConvention, Family
from .llama import read_layer
from .qwen_files import QWEN2_5_FILES, QWEN2_FILES

VISION_MARKS = "<|vision_start|>", "<|vision_end|>"  # the processor leaves these to the template


class QwenBudget(Budget):
    """Qwen keeps an image's size, rounded to whole tokens, between a least and a most number of pixels."""

    takes_video = planar_patches = True
    needs = "merge_size"
    LONGEST_STRIP = 200  # times its breadth; the processor refuses more

    def __init__(self, processor: Any, pixels: int) -> None:
        super().__init__(processor, pixels)
        images = processor.image_processor
        self.side = images.patch_size * images.merge_size
        self.least = images.size["shortest_edge"]
        self.stamps_frames = hasattr(processor, "vision_start_token")  # from Qwen3-VL on

    def seen(self, size: Size, pixels: int) -> Size:
        width, height = self._broadened(size)
        height, width = smart_resize(height, width, self.side, self._least(pixels), pixels)
        return width, height

    def tokens(self, seen: Size) -> int:
        return int(math.prod(seen) // self.side**2)

    def clip_tokens(self, seen: Size, frames: int) -> int:
        return math.ceil(frames / self.processor.video_processor.temporal_patch_size) * self.tokens(seen)

    def fitted(self, image: Image, pixels: int) -> Image:
        image = reduced(image, self.seen(image.size, pixels))
        return resized(image, self._broadened(image.size))

    def fitted_frame(self, frame: Image) -> Image:
        return resized(frame, self.seen(frame.size, self.frame_pixels))

    def image_options(self) -> dict[str, Any]:
        return {"size": {"shortest_edge": self._least(self.pixels), "longest_edge": self.pixels}}

    def outline(self, sizes: list[Size]) -> dict[str, Any]:
        patch = self.processor.image_processor.patch_size
        return {"image_grid_thw": torch.tensor([[1, height // patch, width // patch] for width, height in sizes])}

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

    def stamps(self, times: Sequence[float]) -> list[str]:
        brackets = "".join(VISION_MARKS)
        if not self.stamps_frames:
            return [brackets + self.time_line(times)]
        return [
            f"<{time:.1f} seconds>{brackets}" for time in times[:: self.processor.video_processor.temporal_patch_size]
        ]

    def notes(self) -> list[str]:
        return []

    def _least(self, pixels: int) -> int:
        return int(max(1, min(self.least, pixels // 2)))  # enlarging rounds up, so it aims well under the budget

    def _broadened(self, size: Size) -> Size:
        breadth = math.ceil(max(size) / self.LONGEST_STRIP)
        return max(size[0], breadth), max(size[1], breadth)


def _foreign_files(processor: Any, config: Any) -> str | None:
    """The generations' files load for each other, and then fail in the middle of a run."""
    if getattr(processor.image_processor, "patch_size", None) != config.vision_config.patch_size:
        return "processor"
    return "tokenizer" if processor.image_token_id != config.image_token_id else None


LOCATE = 'Locate every {target} in the image. Output the bbox coordinates in JSON, as "bbox_2d" and "label".'
_MARKUP = "Qwen2-VL learned boxes in a markup of its own, not in JSON: check them, or use Qwen3-VL."
QWEN2 = Family(
    ("qwen2", "qwen2_vl"),
    text_only=("qwen2",),
    read_layer=read_layer,
    adapters=Adapters(qwen_forward),
    budget=QwenBudget,
    boxes=BoxConvention(LOCATE + " A box is [x1, y1, x2, y2], from 0 to 1000.", "bbox_2d", caveat=_MARKUP),
    foreign_files=_foreign_files,
    blueprint=QWEN2_FILES,
)
QWEN2_5 = replace(
    QWEN2,
    model_types=("qwen2_5_vl",),
    boxes=BoxConvention(LOCATE, "bbox_2d", seen_pixels=True),
    blueprint=QWEN2_5_FILES,
    overflows_in_fp16="model.visual",
)
