"""How codes of 2 to 8 bits lie in memory.

A row holds the plane of its codes' low bits, then that of their high bits. In a plane of four bits, a run of 32 columns
takes eight 16-bit words, and nibble j of word e is column 8 * j + e. So one shift and one mask of a 32-bit word give
two neighbouring columns, in the thread where a tensor core wants them. In a plane of two bits or one, two or four runs
share those nibbles, the first in the lowest bits.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .layouts import RUN, Layout


def plane_bytes(columns: int, bits: int) -> int:
    return -(-columns * bits // (4 * RUN)) * 16


def to_planes(codes: Tensor, layout: Layout) -> Tensor:
    """uint8 codes (..., columns) as rows of bytes."""
    if layout.bits == layout.low:
        return _to_plane(codes, layout.low)
    low, high = codes & (1 << layout.low) - 1, codes >> layout.low
    return torch.cat((_to_plane(low, layout.low), _to_plane(high, layout.bits - layout.low)), dim=-1)


def from_planes(values: Tensor, columns: int, layout: Layout) -> Tensor:
    """The int16 codes of whole runs."""
    end, width = plane_bytes(columns, layout.low), -(-columns // RUN) * RUN
    codes = _from_plane(values[..., :end], layout.low)[..., :width]
    if layout.bits > layout.low:
        codes.add_(_from_plane(values[..., end:], layout.bits - layout.low)[..., :width], alpha=1 << layout.low)
    return codes


def _to_plane(codes: Tensor, bits: int) -> Tensor:
    sharing = 4 // bits
    if spare := -codes.shape[-1] % (sharing * RUN):
        codes = functional.pad(codes, (0, spare))
    nibbles, *others = codes.unflatten(-1, (-1, sharing, RUN)).unbind(-2)
    for index, other in enumerate(others, 1):
        nibbles = nibbles | other << index * bits
    first, second, third, fourth = nibbles.split(8, dim=-1)
    return torch.stack((first.add(second, alpha=16), third.add(fourth, alpha=16)), dim=-1).flatten(-3)


def _from_plane(plane: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=plane.device).view(4, -1).T.reshape(-1, 1)
    words = plane.view(torch.int16).unflatten(-1, (-1, 1, 8))
    return (words >> shifts).bitwise_and_((1 << bits) - 1).flatten(-3)
