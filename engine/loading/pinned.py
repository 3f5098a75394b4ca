"""Pinned host memory, which the GPU reads at the speed of the bus."""

import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import psutil
import torch
from torch import Tensor

MOST_PINNED_SHARE = 0.4  # Windows pins half of the RAM at most, for all programs together
_LEFT_FREE = 2 << 30
_PORTABLE_AND_MAPPED = 3


def pinnable_bytes() -> int:
    """What a model may keep pinned for as long as it is loaded. No other program can swap that out."""
    ram = psutil.virtual_memory()
    return max(
        0, min(ram.available - _LEFT_FREE, int(ram.total * (MOST_PINNED_SHARE if sys.platform == "win32" else 1)))
    )


def host_memory(size: int, pin: bool) -> tuple[Tensor, bool]:
    """And whether it is pinned. torch's own pinned memory is rounded up to a power of two, and never freed."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    else:
        pages = mmap.mmap(-1, size)
    array = np.frombuffer(pages, np.uint8)
    memory = torch.from_numpy(array).zero_()  # all cores take the page faults, which are most of the cost
    if not (pin and torch.cuda.is_available()):
        return memory, False
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), size, _PORTABLE_AND_MAPPED)):
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")  # the next launch reports the failure, whoever makes it
        return memory, False
    # The pages outlive the array, so they are still there when this runs.
    weakref.finalize(
        array, lambda address, _: runtime.cudaHostUnregister(address), memory.data_ptr(), pages
    ).atexit = False
    return memory, True


def move_to_pinned(tensors: Iterable[Tensor]) -> bool:
    """False if the system would not pin them all."""
    for group in by_storage(tensors):
        memory, is_pinned = host_memory(group[0].untyped_storage().nbytes(), pin=True)
        if group[0].is_cuda and not is_pinned:
            return False
        point_at(group, memory.copy_(bytes_of(group[0])))
    return True


def by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            groups[tensor.untyped_storage().data_ptr()].append(tensor)
    return list(groups.values())


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def point_at(group: list[Tensor], memory: Tensor) -> None:
    for tensor in group:
        with torch.inference_mode(tensor.is_inference()):
            moved = torch.empty(0, dtype=tensor.dtype, device=memory.device)
            tensor.data = moved.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
