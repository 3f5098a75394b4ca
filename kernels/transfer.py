"""Copies from the host that the GPU need not wait for."""

import torch
from torch import Tensor

_SMALL = 8 << 20
_PIECE = 32 << 20  # small enough that torch's store of pinned memory stays small, and is used again
_NUMPY_TYPES = torch.uint8, torch.int32, torch.int64, torch.float32


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values` on the device. From pageable memory a copy would first wait for all queued work, and then crawl."""
    if device.type != "cuda" or values.is_cuda:
        return values.to(device)
    if values.nbytes <= _SMALL and values.dtype in _NUMPY_TYPES:
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        pinned.numpy()[...] = values.numpy()  # torch would wait for a thread on every core, busy or not
        return pinned.to(device, non_blocking=True)
    out = torch.empty(values.shape, dtype=values.dtype, device=device)
    step = _PIECE // values.element_size()
    in_flight: list[torch.cuda.Event] = []
    for source, target in zip(values.reshape(-1).split(step), out.view(-1).split(step), strict=True):
        if len(in_flight) == 2:
            in_flight.pop(0).synchronize()
        target.copy_(source.pin_memory(), non_blocking=True)
        in_flight.append(torch.cuda.current_stream(device).record_event())
    return out
