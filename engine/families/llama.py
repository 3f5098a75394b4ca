"""Plain pre-norm layers, which Qwen shares. SmolVLM is a Llama that sees tiles."""

import math
from typing import Any

from PIL.Image import Image, Resampling

from ...patches.attention.patch import Adapters
from ...patches.vision.fused import siglip_forward
from ..decoder.feed_forward import Experts
from ..decoder.layers import Layer
from ..media.budget import Budget, Size, resized
from .family import Family
from .llama_files import LLAMA_FILES, SMOLVLM_FILES
from .reader import Declined, Reader


def read_layer(read: Reader, index: int) -> Layer:
    layer = read.text.layers[index]
    return Layer(
        mixer_norm=read.norm(layer.input_layernorm),
        mixer=read.attention(index),
        feed_forward_norm=read.norm(layer.post_attention_layernorm),
        feed_forward=read_experts(read, layer.mlp) if hasattr(layer.mlp, "experts") else read.mlp(layer.mlp),
    )


def read_experts(read: Reader, block: Any) -> Experts:
    if not getattr(block.gate, "norm_topk_prob", True):
        raise Declined("its router does not renormalise the chosen experts")
    return read.experts(block.experts, read.matrix(block.gate), read.config.num_experts_per_tok)


class TileBudget(Budget):
    """SmolVLM sees an overview and, if a square grid fits in the budget beside it, tiles."""

    resizes_on_gpu = False  # torch has no Lanczos filter there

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
        return resized(image, self.seen(image.size, pixels), Resampling.LANCZOS)

    def image_options(self) -> dict[str, Any]:
        return {"do_resize": False, "do_image_splitting": True}

    def outline(self, sizes: list[Size]) -> dict[str, Any]:
        grids = [(0, 0) if max(size) == self.tile else (size[0] // self.tile, size[1] // self.tile) for size in sizes]
        return {"cols": [[columns for columns, _ in grids]], "rows": [[rows for _, rows in grids]]}

    def notes(self) -> list[str]:
        return []


LLAMA = Family(("llama",), text_only=("llama",), blueprint=LLAMA_FILES, read_layer=read_layer)
SMOLVLM = Family(
    ("idefics3", "smolvlm"),
    read_layer=read_layer,
    adapters=Adapters(siglip_forward),
    budget=TileBudget,
    # SmolVLM2's own differs only for video, which goes in as images, and needs num2words, which needs a source build.
    processor_class="Idefics3Processor",
    blueprint=SMOLVLM_FILES,
)
