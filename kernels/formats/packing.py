"""Rounds dense weights to int8 or int4. It needs no calibration data."""

import torch
from torch import Tensor
from torch.nn import functional

from .matrix import GROUP, Matrix

# Weights rounded at a time: on a GPU this bounds the workspace, and on the CPU it stays in the cache.
_SLAB = {"cpu": 1 << 18}
_GPU_SLAB = 1 << 23
_REFITS = 4


def packed_bytes(shape: torch.Size, bits: int) -> int:
    rows, columns = shape[:-1].numel(), shape[-1]
    return rows * (columns + 4 if bits == 8 else -(-columns // GROUP) * (GROUP // 2 + 4))


def pack(weight: Tensor, bits: int, device: torch.device) -> Matrix:
    """Quantise a matrix or a stack onto `device`, which never holds more than a slab of the dense weight."""
    *shape, columns = weight.shape
    rows = weight.reshape(-1, columns)
    if bits == 8:
        values = torch.empty(len(rows), columns, dtype=torch.int8, device=device)
        scales = torch.empty(len(rows), dtype=torch.float32, device=device)
    else:
        groups = -(-columns // GROUP)
        values = torch.empty(len(rows), groups * GROUP // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(len(rows), groups, 2, dtype=torch.bfloat16, device=device)
    rounded = _to_int8 if bits == 8 else _to_int4
    step = max(_SLAB.get(device.type, _GPU_SLAB) // columns, 1)
    for start in range(0, len(rows), step):
        slab = slice(start, start + step)
        values[slab], scales[slab] = rounded(rows[slab].to(device).float())
    return Matrix(
        values.unflatten(0, shape), columns, scales.unflatten(0, shape), format="int8" if bits == 8 else "int4"
    )


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(dim=1) / 127
    return _divide(rows, scales[:, None]).round_(), scales


def _to_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    # Repeating the last column leaves the last group's range as it is.
    padded = functional.pad(rows[None], (0, -rows.shape[1] % GROUP), mode="replicate")
    groups = padded.view(len(rows), -1, GROUP)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 15
    centre = low + 8 * step
    # Least squares for step and centre given the codes, then new codes: each round lowers the error.
    mean = groups.mean(dim=-1, keepdim=True)
    for _ in range(_REFITS):
        codes = _nearest(groups, step, centre)
        mean_code = codes.mean(dim=-1, keepdim=True)
        codes -= mean_code
        step = _divide((codes * groups).sum(dim=-1, keepdim=True), codes.square_().sum(dim=-1, keepdim=True))
        centre = mean - step * mean_code
    scales = torch.cat((step, centre), dim=-1).bfloat16()
    codes = _nearest(groups, *scales.float().split(1, dim=-1)).add_(8).to(torch.uint8)
    return (codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4).flatten(1), scales


def _nearest(groups: Tensor, step: Tensor, centre: Tensor) -> Tensor:
    return _divide(groups - centre, step).round_().clamp_(-8, 7)


def _divide(values: Tensor, by: Tensor) -> Tensor:
    """Constant rows and groups have a divisor of zero."""
    return values / by.clamp_min(1e-30)
