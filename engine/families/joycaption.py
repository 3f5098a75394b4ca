"""JoyCaption: a LLaVA of SigLIP and Llama 3.1."""

from typing import Any

import torch
from PIL.Image import Image, Resampling

from ..media.budget import Size, resized
from .family import Family
from .gemma3 import FixedBudget
from .llama import SMOLVLM, read_layer
from .llama_files import JOYCAPTION_FILES


class SquashedBudget(FixedBudget):
    """It was trained on images squashed to its square with a Lanczos filter."""

    resizes_on_gpu = False

    def tokens(self, seen: Size) -> int:
        return int(seen[0] // self.processor.patch_size) ** 2

    def outline(self, sizes: list[Size]) -> dict[str, Any]:
        return {"pixel_values": torch.zeros(()).expand(len(sizes), 3, sizes[0][1], sizes[0][0])}

    def fitted(self, image: Image, pixels: int) -> Image:
        return resized(image, self.seen(image.size, pixels), Resampling.LANCZOS)


def _is_joycaption(config: Any) -> bool:
    return bool(config.vision_config.model_type == "siglip_vision_model" and config.text_config.model_type == "llama")


JOYCAPTION = Family(
    ("llava",),
    includes=_is_joycaption,
    read_layer=read_layer,
    adapters=SMOLVLM.adapters,
    budget=SquashedBudget,
    blueprint=JOYCAPTION_FILES,
)
