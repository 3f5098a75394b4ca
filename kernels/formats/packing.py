"""Rounds dense weights to int8, int4 or fp8. It needs no calibration data."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ..transfer import upload_paced
from .layouts import GROUP, LAYOUTS, RUN, Format
from .matrix import Matrix
from .planes import plane_bytes, to_planes

Bits = int | Literal["fp8"]  # 8 and 4 mean integers
LARGEST_FP8 = 448.0

# Weights packed at a time: on a GPU this bounds the workspace, and on the CPU it stays in the cache.
_SLAB = {"cpu": 1 << 18}
_GPU_SLAB = 1 << 23
_REFITS = 4


def packed_bytes(shape: torch.Size, bits: Bits) -> int:
    rows, columns = shape[:-1].numel(), shape[-1]
    return rows * (plane_bytes(columns, 4) + -(-columns // GROUP) * 4 if bits == 4 else columns + 4)


def pack(weight: Tensor, bits: Bits, device: torch.device) -> Matrix:
    """Quantise a matrix or a stack onto `device`, which never holds more than a slab of the dense weight."""
    format, rounded = {8: ("int8", to_int8), 4: ("int4", _to_int4), "fp8": ("fp8", to_fp8)}[bits]
    return by_slabs(lambda rows: rounded(rows.float()), format, weight.shape[-1], device, weight)


def by_slabs(
    convert: Callable[..., tuple[Tensor, Tensor]], format: Format, columns: int, device: torch.device, *sources: Tensor
) -> Matrix:
    """A matrix whose values and scales `convert` makes, on `device`, from a few rows of each source at a time."""
    shape = sources[0].shape[:-1]
    flat = [source.reshape(shape.numel(), -1) for source in sources]
    step = max(_SLAB.get(device.type, _GPU_SLAB) // columns, 1)
    whole: list[Tensor] = []
    for start in range(0, shape.numel(), step):
        slab = slice(start, start + step)
        parts = convert(*(upload_paced(source[slab], device) for source in flat))
        whole = whole or [part.new_empty(shape.numel(), *part.shape[1:]) for part in parts]
        whole[0][slab], whole[1][slab] = parts
    return Matrix(whole[0].unflatten(0, shape), columns, whole[1].unflatten(0, shape), format=format)


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(dim=-1) * (1 / 127)  # as a GPU divides, so that a table packed on the host is the same
    return _divide(rows, scales[..., None]).round_().to(torch.int8), scales


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(dim=-1) / LARGEST_FP8
    return _divide(rows, scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8), scales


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
    return to_planes(codes.flatten(1)[:, : -(-rows.shape[1] // RUN) * RUN], LAYOUTS["int4"]), scales


def _nearest(groups: Tensor, step: Tensor, centre: Tensor) -> Tensor:
    return _divide(groups - centre, step).round_().clamp_(-8, 7)


def _divide(values: Tensor, by: Tensor) -> Tensor:
    """Constant rows and groups have a divisor of zero."""
    return values / by.clamp_min(1e-30)
