"""An image as bytes, which becomes the vision encoder's input on the device, and only if its features are wanted."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from ...kernels.transfer import upload
from .budget import Budget, Size

_FILTERS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_STRIPS = 4  # hashed side by side: a second question waits for it, and it lets go of the GIL
_SAMPLED = 32  # every so many rows and columns
_HASHERS = ThreadPoolExecutor(_STRIPS, "fovea")
_MOST_GPU_REDUCTION = 16  # the GPU's filter must fit its shared memory


class ImageKey:
    """Equal for any two images that give the vision encoder the same input.

    A sample of its pixels tells that an image is new, so only one that may be known waits for its digests.
    """

    def __init__(self, values: Tensor, *details: object) -> None:
        self._sample = values.numpy()[::_SAMPLED, ::_SAMPLED].tobytes()
        self._digests = [_HASHERS.submit(digest, strip, *details) for strip in values.chunk(_STRIPS)]

    def __hash__(self) -> int:
        return hash(self._sample)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageKey) and self._sample == other._sample and self._whole == other._whole

    @property
    def _whole(self) -> list[str]:
        return [each.result() for each in self._digests]


class Pixels:
    def __init__(self, image: Image, budget: Budget) -> None:
        self.values = torch.from_numpy(np.array(image))  # (height, width, 3)
        self.seen, self.budget = budget.seen(image.size, budget.pixels), budget
        self.key = ImageKey(self.values, self.seen, budget.image_options())


def digest(values: Tensor, *details: object) -> str:
    found = hashlib.sha256(repr((values.shape, details)).encode())
    found.update(values.contiguous().numpy().data)
    return found.hexdigest()


def encoder_inputs(images: Sequence[Pixels], device: torch.device) -> dict[str, Any]:
    """What the image processor makes of images that share a budget."""
    budget = images[0].budget
    processor = budget.processor.image_processor
    mode = _FILTERS.get(processor.resample) if budget.resizes_on_gpu else None
    options = budget.image_options() | {"input_data_format": "channels_first", "return_tensors": "pt"}
    if device.type == "cuda" and mode and all(map(_suits_gpu, images)):
        planes = [resized(upload(image.values, device).permute(2, 0, 1), image.seen, mode) for image in images]
        options["do_resize"] = False
    else:
        planes = [image.values.permute(2, 0, 1).contiguous() for image in images]
    return dict(processor([planes], **options))


def _suits_gpu(image: Pixels) -> bool:
    height, width, _ = image.values.shape
    return max(width / image.seen[0], height / image.seen[1]) <= _MOST_GPU_REDUCTION


def resized(planes: Tensor, size: Size, mode: str) -> Tensor:
    """Across and then down, rounded to bytes in between, as Pillow and torch's CPU kernel do it."""
    if planes.shape[1:] == size[::-1]:
        return planes.contiguous()
    out = planes.new_empty(3, size[1], size[0])
    for plane, target in zip(planes, out, strict=True):  # one at a time, as a large photo is large in floats
        values = plane[None, None].float()
        for shape in ((len(plane), size[0]), size[::-1]):
            values = functional.interpolate(values, shape, mode=mode, antialias=True).round_().clamp_(0, 255)
        target.copy_(values[0, 0])
    return out
