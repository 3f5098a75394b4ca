"""torch's own int8 and int4 matmuls, which keep decoding fast on NVIDIA GPUs without Triton."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ..profiles.gpu import describe
from ..samples import makers
from ..self_check import self_check
from .layouts import GROUP, TILE_ROWS
from .matrix import Matrix
from .packing import by_slabs, pack
from .planes import from_planes

# Their time or their workspace grows with the tokens, so beyond this the weights are unpacked instead.
_MOST_TOKENS = {8: 32, 4: 64}
_FEWEST_INT8_ROWS = 32  # that torch takes
_DIGITS = 4
_HALVES = 0x808080  # adding 128 to each lower digit and taking it off again, without a carry, makes it signed


def tile(matrix: Matrix) -> Matrix:
    """The same int4 weights for torch's kernel: byte j holds columns j and j + 32, and eight rows take turns."""
    assert matrix.scales is not None

    def halves(values: Tensor) -> tuple[Tensor, Tensor]:
        codes = from_planes(values, matrix.columns, matrix.layout).to(torch.uint8)
        low, high = functional.pad(codes, (0, -codes.shape[1] % GROUP)).unflatten(1, (-1, 2, GROUP // 2)).unbind(2)
        return low | high << 4, values[:, :0]

    pairs = by_slabs(halves, "int4_tiled", matrix.columns, matrix.values.device, matrix.values).values
    values = pairs.unflatten(0, (-1, TILE_ROWS)).transpose(1, 2).reshape(matrix.rows, -1)
    return replace(matrix, values=values, scales=group_major(matrix.scales), format="int4_tiled")


def group_major(scales: Tensor) -> Tensor:
    return scales.transpose(0, 1).contiguous().transpose(0, 1)


def takes(x: Tensor, matrix: Matrix) -> bool:
    if matrix.format == "int8":
        aligned = matrix.rows % 16 == 0 and matrix.columns % 16 == 0
        return aligned and len(x) <= _MOST_TOKENS[8] and works(x.device, 8)
    return matrix.format == "int4_tiled" and len(x) <= _MOST_TOKENS[4]


def product(x: Tensor, matrix: Matrix) -> Tensor:
    """Without the bias."""
    assert matrix.scales is not None
    return (_int8 if matrix.bits == 8 else _int4)(x, matrix.values, matrix.scales)


def _int8(x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """Both operands must be int8, so x goes in as four digits of 8 bits, and keeps its precision."""
    tokens, columns = x.shape
    unit = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True, dtype=torch.float32).mul_(2**-30).add_(1e-30)
    digits = (x / unit).int().add_(_HALVES).bitwise_xor_(_HALVES).view(torch.int8).view(tokens, columns, _DIGITS)
    rows = digits.new_empty(max(tokens * _DIGITS, _FEWEST_INT8_ROWS), columns)  # spare rows' products are not read
    rows[: tokens * _DIGITS].view(tokens, _DIGITS, columns).copy_(digits.mT)
    sums = torch._int_mm(rows, values.T)[: tokens * _DIGITS].view(tokens, _DIGITS, -1)
    return (sums * _place_values(x.device)).sum(dim=1).mul_(unit).mul_(scales)


@cache
def _place_values(device: torch.device) -> Tensor:
    return torch.tensor([[256.0**digit] for digit in range(_DIGITS)], dtype=torch.float32, device=device)


def _int4(x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    if x.shape[1] % GROUP:
        x = functional.pad(x, (0, -x.shape[1] % GROUP))
    # The kernel numbers a group's 64 codes in the order of a tensor core's operand; x is reordered to match.
    x = x.view(-1, 2, 4, 2, 2, 2).permute(0, 3, 5, 1, 2, 4).reshape(len(x), -1)
    words = values.view(torch.int32).view(-1, scales.shape[1], 32, 2)
    return torch._weight_int4pack_mm(x, words, GROUP, scales.transpose(0, 1).contiguous())


@cache
def works(device: torch.device, bits: int) -> bool:
    """The kernels and their layouts are private to torch, so they are tried before any weight relies on them."""
    if describe(device).sm < 80:
        return False
    random, _ = makers(device, torch.bfloat16)
    matrix, x = pack(random(32, 3 * GROUP), bits, device), random(2, 3 * GROUP)
    stored, dense = tile(matrix) if bits == 4 else matrix, matrix.dense(torch.float32)
    return not self_check(lambda x: product(x, stored), lambda x: x.float() @ dense.T, x, tolerance=0.02)
