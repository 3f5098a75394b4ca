"""Copies from the host to the GPU through pinned memory. From pageable memory a copy crawls."""

import torch
from torch import Tensor

_SMALL = 8 << 20
_PIECE = 32 << 20  # small enough that torch's store of pinned memory stays small, and is used again
_NUMPY_TYPES = torch.uint8, torch.int32, torch.int64, torch.float32


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values` on the device, without waiting for the work that is queued there, unless they are large."""
    if device.type != "cuda" or values.is_cuda or values.nbytes > 2 * _PIECE:
        return upload_paced(values, device)
    pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
    if values.nbytes <= _SMALL and values.dtype in _NUMPY_TYPES:
        pinned.numpy()[...] = values.numpy()  # torch would wait for a thread on every core, busy or not
    else:
        pinned.copy_(values)
    return pinned.to(device, non_blocking=True)


def upload_paced(values: Tensor, device: torch.device) -> Tensor:
    """For weights. The host can outrun the bus, and every copy that waits its turn holds pinned memory of its own."""
    if device.type != "cuda" or values.is_cuda:
        return values.to(device)
    out = torch.empty(values.shape, dtype=values.dtype, device=device)
    step = _PIECE // values.element_size()
    for source, target in zip(values.reshape(-1).split(step), out.view(-1).split(step), strict=True):
        pinned = source.pin_memory()  # while the GPU takes the piece before
        torch.cuda.current_stream(device).synchronize()
        target.copy_(pinned, non_blocking=True)
    return out
