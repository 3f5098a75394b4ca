"""Sandwich-norm layers, sliding and full, each kind with its own RoPE table."""

from typing import Any

import torch
from PIL.Image import Image

from ...patches.attention.patch import Adapters
from ...patches.vision.fused import siglip_forward
from ..decoder.layers import Layer
from ..decoder.step import ImageSight
from ..media.budget import MEGAPIXEL, Budget, Size, reduced
from ..request import Request
from .family import BoxConvention, Family
from .gemma3_files import GEMMA3_FILES
from .reader import Reader


def read_layer(read: Reader, index: int, source: int | None = None, images: ImageSight = "two_way") -> Layer:
    layer = read.text.layers[index]
    return Layer(
        mixer_norm=read.norm(layer.input_layernorm),
        mixer=read.attention(index, rope=read.config.layer_types[index], source=source, images=images),
        mixer_output_norm=read.norm(layer.post_attention_layernorm),
        feed_forward_norm=read.norm(layer.pre_feedforward_layernorm),
        feed_forward=read.mlp(layer.mlp),
        feed_forward_output_norm=read.norm(layer.post_feedforward_layernorm),
    )


class FixedBudget(Budget):
    """Gemma 3 and PaliGemma see every image as one square."""

    def seen(self, size: Size, pixels: int) -> Size:
        square = self.processor.image_processor.size
        return square["width"], square["height"]

    def tokens(self, seen: Size) -> int:
        return int(self.processor.image_seq_length)

    def fitted(self, image: Image, pixels: int) -> Image:
        return reduced(image, self.seen(image.size, pixels))

    def outline(self, sizes: list[Size]) -> dict[str, Any]:
        return {"num_crops": [0] * len(sizes)}

    def notes(self) -> list[str]:
        if self.pixels == Request.max_megapixels * MEGAPIXEL:
            return []
        width, height = self.seen((1, 1), self.pixels)
        return [f"max_megapixels has no effect: this model sees every image at {width}x{height}."]


class Gemma3Budget(FixedBudget):
    def clip_tokens(self, seen: Size, frames: int) -> int:
        return frames * (self.tokens(seen) + 4)  # the processor puts a mark and a blank line on each side


DETECT = 'Detect every {target} in the image. Output only JSON, with "box_2d" and "label".'
_UNSHOWN = "Google shows boxes only with Gemma 4: check those of Gemma 3, or use Gemma 4."
GEMMA3 = Family(
    ("gemma3", "gemma3_text"),
    text_only=("gemma3_text",),
    read_layer=read_layer,
    norm_style="one_plus",
    adapters=Adapters(siglip_forward),
    budget=Gemma3Budget,
    blueprint=GEMMA3_FILES,
    boxes=BoxConvention(DETECT + " A box is [y1, x1, y2, x2], from 0 to 1000.", "box_2d", True, caveat=_UNSHOWN),
    unsafe_dtypes=(torch.float16,),
)
