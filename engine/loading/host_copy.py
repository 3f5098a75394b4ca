"""A copy of a model's weights in pinned host memory, made at its first eviction.

Weights never change. So a later eviction only lets go of the GPU's copy, and a return runs at the speed of the bus.
"""

from collections.abc import Hashable, Iterable

import psutil
import torch
from torch import Tensor

from ...kernels.transfer import upload_paced
from .pinned import MOST_PINNED_SHARE, by_storage, bytes_of, host_memory, point_at

_ALIGNMENT = 256
_LEAST_FREE_SHARE = 0.15  # of the RAM; with less free, the copy is not kept while the GPU has the weights


class HostCopy:
    def __init__(self) -> None:
        self._memory: Tensor | None = None
        self._layout: list[Hashable] = []
        self._is_pinned = self._is_in_use = False

    def move(self, tensors: Iterable[Tensor], target: torch.device) -> None:
        """Tensors that share memory go on sharing it, as the projections that run as one matrix do."""
        groups = by_storage(tensors)
        if target.type == "cpu":
            self._to_host(groups)
            return
        for group in (group for group in groups if group[0].device != target):
            stored = bytes_of(group[0])
            moved = stored.to(target, non_blocking=True) if self._holds(stored) else upload_paced(stored, target)
            point_at(group, moved)
        if self._memory is not None:
            torch.cuda.current_stream(target).synchronize()
        self._is_in_use = False

    def drop_if_memory_is_short(self) -> None:
        if self._memory is not None and not self._is_in_use:
            ram = psutil.virtual_memory()
            if ram.available < _LEAST_FREE_SHARE * ram.total:
                self._memory, self._layout = None, []

    def _holds(self, stored: Tensor) -> bool:
        inside = self._memory is not None and 0 <= stored.data_ptr() - self._memory.data_ptr() < len(self._memory)
        return inside and self._is_pinned

    def _to_host(self, groups: list[list[Tensor]]) -> None:
        sizes = [group[0].untyped_storage().nbytes() for group in groups]
        rooms = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        layout: list[Hashable] = [
            (size, *((id(each), each.storage_offset()) for each in group))
            for size, group in zip(sizes, groups, strict=True)
        ]
        is_stale = layout != self._layout  # as after the first run, which joins some matrices
        if is_stale:
            self._memory, self._layout = None, []
            may_pin = sum(rooms) <= MOST_PINNED_SHARE * psutil.virtual_memory().total
            self._memory, self._is_pinned = host_memory(sum(rooms), may_pin)
        assert self._memory is not None
        self._is_in_use, start = True, 0
        for group, size, room in zip(groups, sizes, rooms, strict=True):
            # A storage of its own for each, so that what shares memory can still be told from what does not.
            place, start = torch.from_numpy(self._memory.numpy()[start : start + size]), start + room
            point_at(group, place.copy_(bytes_of(group[0])) if is_stale else place)
        self._layout = layout
