"""Runs the vision encoder, and remembers its results so that a second question about an image skips it."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...patches.override import Override
from ..chat.prompt import Prompt

CACHE_BYTES = 512 * 2**20
# The processor's key, and the model's method that takes it.
ENCODER_METHODS = {"pixel_values": "get_image_features", "pixel_values_videos": "get_video_features"}
_FIELDS = "pooler_output", "deepstack_features"

# By method, then by the fields of its output that the language model reads.
Features = dict[str, dict[str, Any]]


def encode_images(model: Any, prompt: Prompt, device: torch.device) -> Features:
    features = {}
    for key, name in ENCODER_METHODS.items():
        if key in prompt.inputs:
            method = getattr(model.model, name)
            arguments = {
                # Qwen's vision encoders read their grids on the host.
                wanted: prompt.inputs[wanted] if wanted.endswith("grid_thw") else prompt.on(device, wanted)
                for wanted in inspect.signature(method).parameters
                if wanted in prompt.inputs
            }
            output = method(**arguments, return_dict=True)
            features[name] = {field: getattr(output, field) for field in _FIELDS if hasattr(output, field)}
    return features


def are_finite(features: Features) -> bool:
    checks = [tensor.isfinite().all() for tensor in _tensors(features)]
    return not checks or bool(torch.stack(checks).all())


def served(model: Any, batch: Sequence[Features]) -> list[Override]:
    """Overrides under which the model's forward takes these features instead of running its vision encoder.

    They keep the methods' signatures, by which `generate` picks their arguments.
    """
    return [
        (model.model, name, update_wrapper(partial(_joined, outputs), getattr(model.model, name)))
        for name in ENCODER_METHODS.values()
        if (outputs := [features[name] for features in batch if name in features])
    ]


def _joined(outputs: Sequence[Any], *_: Any, **__: Any) -> Any:
    joined = BaseModelOutputWithPooling(pooler_output=_concatenated([output["pooler_output"] for output in outputs]))
    if "deepstack_features" in outputs[0]:
        levels = zip(*(output["deepstack_features"] for output in outputs), strict=True)
        joined["deepstack_features"] = [_concatenated(level) for level in levels]
    return joined


def _concatenated(parts: Sequence[Any]) -> Any:
    """Features are one tensor or one for each image, depending on the family and on transformers' version."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else tuple(each for part in parts for each in part)


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return type(value)(_mapped(item, change) for item in value)


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(value, found.append)
    return found


class FeatureCache:
    """Lives in host memory, so it outlasts an offload and takes nothing from the GPU."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Features, int]] = OrderedDict()
        self._on_device: dict[Hashable, Features] = {}

    def get(self, key: Hashable, device: torch.device) -> Features | None:
        if key not in self._entries:
            return self._on_device.get(key)
        self._entries.move_to_end(key)
        features: Features = _mapped(self._entries[key][0], lambda tensor: tensor.to(device))
        return features

    def put(self, key: Hashable, features: Features) -> None:
        """The copy to the host waits for `settle`, which keeps it off the way to the first token."""
        self._on_device[key] = features

    def settle(self) -> None:
        while self._on_device:
            key, features = self._on_device.popitem()
            size = sum(tensor.nbytes for tensor in _tensors(features))
            if size <= CACHE_BYTES:
                self._entries[key] = _mapped(features, Tensor.cpu), size
        while sum(size for _, size in self._entries.values()) > CACHE_BYTES:
            self._entries.popitem(last=False)
