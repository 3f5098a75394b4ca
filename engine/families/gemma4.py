"""Gemma 3's layers, with shared keys and values, per-layer inputs, experts and a scale."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image

from ...kernels.reference.norm import Norm
from ...patches.attention.patch import Adapters
from ...patches.transformers_internals import get_aspect_ratio_preserving_size
from ...patches.vision.gemma4 import gemma4_forward
from ..decoder.feed_forward import ExpertsBesideMlp
from ..decoder.layers import Layer, PerLayerInput
from ..decoder.step import ImageSight
from ..media.budget import MEGAPIXEL, Budget, Frames, Size, reduced
from . import gemma3
from .family import BoxConvention, Family, ReasoningMarkup
from .gemma4_files import GEMMA4_FILES
from .reader import Reader


def read_layer(read: Reader, index: int) -> Layer:
    module = read.text.layers[index]
    layer = gemma3.read_layer(read, index, _source(read, index), _image_sight(read, index))
    layer = replace(layer, scale=read.tensor(module, "layer_scalar"))
    if hasattr(module, "experts"):
        layer = replace(layer, feed_forward=_experts(read, module), feed_forward_output_norm=None)
    if hasattr(module, "per_layer_input_gate"):
        text = read.text
        read.use(text.embed_tokens_per_layer, text.per_layer_model_projection, text.per_layer_projection_norm)
        gate, projection = read.matrix(module.per_layer_input_gate), read.matrix(module.per_layer_projection)
        norm = read.norm(module.post_per_layer_input_norm)
        layer = replace(layer, per_layer_input=PerLayerInput(index, gate, projection, read.activation, norm))
    return layer


def _image_sight(read: Reader, index: int) -> ImageSight:
    if read.config.use_bidirectional_attention != "vision":
        return "causal"
    if read.model_config.model_type.startswith("gemma4_unified"):
        return "whole"
    return "two_way" if read.config.layer_types[index] == "sliding_attention" else "causal"


def _source(read: Reader, index: int) -> int | None:
    """The last layers reuse the cache of the last layer of their kind that has one."""
    kinds = read.config.layer_types
    owners = len(kinds) - getattr(read.config, "num_kv_shared_layers", 0)
    return None if index < owners else max(other for other in range(owners) if kinds[other] == kinds[index])


def _experts(read: Reader, module: Any) -> ExpertsBesideMlp:
    router = module.router
    expert_scale = read.tensor(router, "per_expert_scale")
    return ExpertsBesideMlp(
        dense=read.mlp(module.mlp),
        dense_output_norm=read.norm(module.post_feedforward_layernorm_1),
        routed=read.experts(module.experts, read.matrix(router.proj), read.config.top_k_experts, expert_scale),
        router_norm=Norm(read.tensor(router, "scale"), read.config.rms_norm_eps, "round_first"),
        routed_norm=read.norm(module.pre_feedforward_layernorm_2),
        routed_output_norm=read.norm(module.post_feedforward_layernorm_2),
        output_norm=read.norm(module.post_feedforward_layernorm),
    )


class SoftTokenBudget(Budget):
    """Gemma 4 scales every image, up or down, to fill one of five token counts."""

    takes_video = True
    most_frames = 60
    needs = "max_soft_tokens"
    COUNTS = (70, 140, 280, 560, 1120)

    def __init__(self, processor: Any, pixels: int) -> None:
        super().__init__(processor, pixels)
        self.patch, self.pooling = processor.image_processor.patch_size, processor.image_processor.pooling_kernel_size
        self.token_pixels = (self.patch * self.pooling) ** 2

    def seen(self, size: Size, pixels: int) -> Size:
        patches = self._count(pixels) * self.pooling**2
        height, width = get_aspect_ratio_preserving_size(size[1], size[0], self.patch, patches, self.pooling)
        return width, height

    def tokens(self, seen: Size) -> int:
        return int(math.prod(seen) // self.token_pixels)

    def fitted(self, image: Image, pixels: int) -> Image:
        return reduced(image, self.seen(image.size, pixels))

    def image_options(self) -> dict[str, Any]:
        return {"max_soft_tokens": self._count(self.pixels)}

    def outline(self, sizes: list[Size]) -> dict[str, Any]:
        return {"num_soft_tokens_per_image": [self.tokens(size) for size in sizes]}

    def video_options(self) -> dict[str, Any]:
        return {"max_soft_tokens": self._count(self.frame_pixels)}

    def with_videos(self, text: str, clips: list[Frames]) -> tuple[str, list[Frames]]:
        # The processor cannot stack videos of different lengths. Frame by frame, it writes the very same prompt.
        token = self.processor.video_token
        first, *rest = text.split(token)
        runs = (" ".join([token] * len(times)) + after for (_, times), after in zip(clips, rest, strict=True))
        singles: list[Frames] = [(pixels[i : i + 1], [time]) for pixels, times in clips for i, time in enumerate(times)]
        return first + "".join(runs), singles

    def stamps(self, times: Sequence[float]) -> list[str]:
        brackets = self.processor.boi_token + self.processor.eoi_token
        return [" ".join(f"{time // 60:02.0f}:{time % 60 // 1:02.0f} {brackets}" for time in times)]

    def notes(self) -> list[str]:
        least = self.COUNTS[0] * self.token_pixels
        if self.pixels >= least:
            return []
        return [f"max_megapixels was raised to {least / MEGAPIXEL:.2f}, the least that this model takes."]

    def _count(self, pixels: int) -> int:
        return max((count for count in self.COUNTS if count * self.token_pixels <= pixels), default=self.COUNTS[0])


GEMMA4 = Family(
    ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    text_only=("gemma4_text",),
    read_layer=read_layer,
    norm_style="round_last",
    adapters=Adapters(gemma4_forward),
    budget=SoftTokenBudget,
    blueprint=GEMMA4_FILES,
    reasoning=(ReasoningMarkup("<|channel>", "thought\n", "<channel|>"),),
    boxes=BoxConvention(gemma3.DETECT, "box_2d", y_first=True),
    unsafe_dtypes=(torch.float16,),
)

_ASSISTANTS = "gemma4_assistant", "gemma4_unified_assistant"
GEMMA4_ASSISTANT = Family(_ASSISTANTS, text_only=_ASSISTANTS, unsafe_dtypes=GEMMA4.unsafe_dtypes, is_assistant=True)
