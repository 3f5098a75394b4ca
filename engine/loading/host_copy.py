"""A copy of a model's weights in pinned host memory, made at its first eviction.

Weights never change. So a later eviction only lets go of the GPU's copy, and a return runs at the speed of the bus.
"""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress

import numpy as np
import psutil
import torch
from torch import Tensor

from ...kernels.transfer import upload

_ALIGNMENT = 256
_LEAST_FREE_SHARE = 0.15  # of the RAM; with less free, the copy is not kept while the GPU has the weights
_MOST_PINNED_SHARE = 0.4  # Windows pins half of the RAM at most, for all programs together


class HostCopy:
    def __init__(self) -> None:
        self._memory: Tensor | None = None
        self._layout: list[Hashable] = []
        self._is_pinned = self._is_in_use = False

    def move(self, tensors: Iterable[Tensor], target: torch.device) -> None:
        """Tensors that share memory go on sharing it, as the projections that run as one matrix do."""
        groups = _by_storage(tensors)
        if target.type == "cpu":
            self._to_host(groups)
            return
        for group in (group for group in groups if group[0].device != target):
            stored = _bytes_of(group[0])
            _point_at(group, stored.to(target, non_blocking=True) if self._holds(stored) else upload(stored, target))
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
            self._memory, self._is_pinned = _host_memory(sum(rooms))
        assert self._memory is not None
        self._is_in_use, start = True, 0
        for group, size, room in zip(groups, sizes, rooms, strict=True):
            # A storage of its own for each, so that what shares memory can still be told from what does not.
            place, start = torch.from_numpy(self._memory.numpy()[start : start + size]), start + room
            _point_at(group, place.copy_(_bytes_of(group[0])) if is_stale else place)
        self._layout = layout


def _by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            groups[tensor.untyped_storage().data_ptr()].append(tensor)
    return list(groups.values())


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _point_at(group: list[Tensor], memory: Tensor) -> None:
    for tensor in group:
        with torch.inference_mode(tensor.is_inference()):
            moved = torch.empty(0, dtype=tensor.dtype, device=memory.device)
            tensor.data = moved.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _host_memory(size: int) -> tuple[Tensor, bool]:
    """And whether it could be pinned. torch's own pinned memory is rounded up to a power of two, and never freed."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    else:
        pages = mmap.mmap(-1, size)
    array = np.frombuffer(pages, np.uint8)
    memory = torch.from_numpy(array).zero_()  # all cores take the page faults, which are most of the cost
    if size > _MOST_PINNED_SHARE * psutil.virtual_memory().total or not torch.cuda.is_available():
        return memory, False
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), size, 1)):
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")  # the next launch reports the failure, whoever makes it
        return memory, False
    # The pages outlive the array, so they are still there when this runs.
    weakref.finalize(
        array, lambda address, _: runtime.cudaHostUnregister(address), memory.data_ptr(), pages
    ).atexit = False
    return memory, True
