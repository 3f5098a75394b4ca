"""Runs the vision and audio encoders, and remembers their results so that a second question skips them."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ...kernels.transfer import upload
from .media_items import MediaItem, check_count, inputs_of

CACHE_BYTES = 512 * 2**20
_DEVICE_BYTES = 128 * 2**20  # of the newest entries, while a run lasts
GROUP_PIXELS = 2**21  # more in one call takes more memory, and is no faster
_PAGER = ThreadPoolExecutor(1, "fovea")


def groups_of(items: Iterable[MediaItem], alone: Callable[[MediaItem], bool]) -> Iterator[list[MediaItem]]:
    """The items of each call of an encoder. Its rounding depends on them, so no cache has a say in this."""
    group: list[MediaItem] = []
    for item in items:
        if alone(item):
            yield [item]
            continue
        if group and not (item.goes_with(group[0]) and sum(each.pixels for each in (*group, item)) <= GROUP_PIXELS):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def encode(model: Any, group: Sequence[MediaItem], device: torch.device) -> Tensor:
    """(1 + deepstack levels, tokens, width)"""
    method, inputs = getattr(model.model, f"get_{group[0].kind}_features"), inputs_of(group, device)
    if "image_grid_thw" in inputs and hasattr(model.model, "visual"):  # Qwen casts them too, and would keep both
        inputs["pixel_values"] = inputs["pixel_values"].to(model.model.visual.dtype)
    wanted = inspect.signature(method).parameters
    output = method(**{name: value for name, value in inputs.items() if name in wanted}, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    if group[0].kind == "audio":
        levels = [output.pooler_output[output.attention_mask]]
    # One tensor or one for each image, depending on the family and on transformers' version.
    parts = [part for level in levels for part in ([level] if isinstance(level, Tensor) else level)]
    features = torch.cat([part.flatten(0, -2) for part in parts]).unflatten(0, (len(levels), -1))
    check_count(features.shape[1], sum(len(item.places) for item in group))
    return features


def _paged_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Touching fresh memory takes several times as long as the copy into it, and can be done while the GPU works."""
    values = torch.empty(shape, dtype=dtype, device="cpu")
    values.view(torch.uint8).numpy().fill(0)
    return values


class FeatureCache:
    """Lives in host memory between runs, so it outlasts an offload and takes nothing from the GPU."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._on_device: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._homes: dict[Hashable, Future[Tensor]] = {}  # for those that are on a GPU

    def get(self, key: Hashable, device: torch.device) -> Tensor | None:
        for entries in (self._on_device, self._entries):
            if key in entries:
                entries.move_to_end(key)
                return upload(entries[key], device)
        return None

    def put(self, key: Hashable, features: Tensor) -> None:
        """The copy to the host waits for `settle`, which keeps it off the way to the first token."""
        self.settle(_DEVICE_BYTES - features.nbytes)
        self._on_device[key] = features
        if features.is_cuda and features.nbytes <= _DEVICE_BYTES:
            self._homes[key] = _PAGER.submit(_paged_in, features.shape, features.dtype)

    def settle(self, kept_bytes: int = 0) -> None:
        while self._on_device and sum(each.nbytes for each in self._on_device.values()) > kept_bytes:
            key, features = self._on_device.popitem(last=False)
            home = self._homes.pop(key, None)
            if features.nbytes <= CACHE_BYTES and features.isfinite().all():
                self._entries[key] = home.result().copy_(features) if home else features.cpu()
        while sum(each.nbytes for each in self._entries.values()) > CACHE_BYTES:
            self._entries.popitem(last=False)
