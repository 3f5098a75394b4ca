"""Linear layers over dense and quantised matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Format, Matrix
from ..reference import linear as reference
from ..reference.activation import Activation
from .activation import gated
from .gemm import gemm
from .gemv import gemv, small_float, step_and_zero
from .launcher import Launcher

# Beyond this, unpacking once for cuBLAS beats unpacking for each block of tokens. That allocates, as prefill may.
_MOST_FUSED_TOKENS = 128
_MOST_UNPACKED = 1 << 27  # weights at a time
_UNPACK_GROUPS = 64  # runs of 32 bytes that a program unpacks


def linear(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    if len(x) == 1:
        gemv(x, matrix, None, None, out)
    elif matrix.bits is None:
        reference.linear(x, matrix, out)  # cuBLAS
    elif len(x) <= _MOST_FUSED_TOKENS:
        gemm(x, matrix, None, out)
    elif matrix.rows * matrix.columns <= _MOST_UNPACKED:
        reference.linear(x, _unpacked(matrix, x.dtype), out)
    else:
        for rows, slab in matrix.slabs(_MOST_UNPACKED // 2):
            reference.linear(x, _unpacked(slab, x.dtype), out[:, rows])


def _unpacked(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    assert matrix.scales is not None
    dense = matrix.values.new_empty(matrix.rows, matrix.columns, dtype=dtype)
    unpack(dense, matrix.values, matrix.scales, matrix.format)
    return Matrix(dense, matrix.columns, bias=matrix.bias)


def gated_linear(x: Tensor, matrix: Matrix, activation: Activation, scratch: Tensor, out: Tensor) -> None:
    if len(x) == 1:
        gemv(x, matrix, activation, None, out)
    else:
        linear(x, matrix, scratch)
        gate, up = scratch.chunk(2, dim=1)
        gated(gate, up, activation, out)


@triton.jit
def _unpack(
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    out += row * COLUMNS
    values += row * ROW_BYTES
    if FORMAT == "int8":
        column = tl.program_id(1) * GROUPS * 32 + tl.max_contiguous(tl.arange(0, GROUPS * 32), 8)
        weights = small_float(tl.load(values + column, mask=column < COLUMNS, other=0)) * tl.load(scales + row)
        tl.store(out + column, weights.to(DTYPE), mask=column < COLUMNS)
    else:
        group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
        byte = tl.max_contiguous(tl.arange(0, 32), 8)[None, :]
        inside = group * 32 < ROW_BYTES
        both = tl.load(values + group * 32 + byte, mask=inside, other=0)
        row_scales = scales.to(tl.pointer_type(tl.int32)) + row * (ROW_BYTES // 32)
        step, zero = step_and_zero(tl.load(row_scales + group, mask=inside, other=0))
        for half in tl.static_range(2):
            column = group * 64 + half * 32 + byte
            weights = small_float(both >> 4 * half & 15) * step + zero
            tl.store(out + column, weights.to(DTYPE), mask=column < COLUMNS)


_launch_unpack = Launcher(_unpack)  # prefill calls it for every layer, and is bound by the host


def unpack(out: Tensor, values: Tensor, scales: Tensor, format: Format) -> None:
    rows, row_bytes = values.shape
    grid = rows, -(-row_bytes // (32 * _UNPACK_GROUPS)), 1
    _launch_unpack(grid, (out, values, scales), (), (format, out.shape[1], row_bytes, _UNPACK_GROUPS))
