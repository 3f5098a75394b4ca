"""Several tokens times a quantised matrix, or times their chosen experts, unpacking on the way to the tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import gemm_tile
from .gemv import low_column, small_float, step_and_zero


@triton.jit
def _multiply(
    weights: tl.tensor, x: tl.tensor, column: tl.tensor, live: tl.tensor, total: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    inputs = tl.load(x[None, :] + column[:, None], mask=live[None, :] & (column[:, None] < COLUMNS), other=0.0)
    return tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")


@triton.jit
def _each_byte(of_group: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = of_group.shape[0]
    GROUPS: tl.constexpr = of_group.shape[1]
    return tl.reshape(tl.broadcast_to(of_group[:, :, None], (ROWS, GROUPS, 32)), (ROWS, GROUPS * 32))


@triton.jit
def _product(
    x: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """(rows, tokens), where `x` points at each token's first column."""
    total = tl.zeros((row.shape[0], x.shape[0]), tl.float32)
    if FORMAT == "int4":
        GROUPS: tl.constexpr = (COLUMNS + 63) // 64
        row_scales = scales.to(tl.pointer_type(tl.int32)) + row[:, None] * GROUPS
        for first in range(0, GROUPS, BLOCK // 32):
            byte = first * 32 + tl.arange(0, BLOCK)
            group = first + tl.arange(0, BLOCK // 32)[None, :]
            both = tl.load(values + row[:, None] * (GROUPS * 32) + byte, mask=byte[None, :] < GROUPS * 32, other=0)
            step, zero = step_and_zero(tl.load(row_scales + group, mask=group < GROUPS, other=0))
            # Under this exponent a code reads as 16 + code.
            step, zero = _each_byte(step), _each_byte(zero - 16 * step)
            low = (both.to(tl.int32) << 19 & 0x780000 | 0x41800000).to(tl.float32, bitcast=True)
            high = (both.to(tl.int32) << 15 & 0x780000 | 0x41800000).to(tl.float32, bitcast=True)
            column = low_column(byte)
            total = _multiply(low * step + zero, x, column, live, total, COLUMNS)
            total = _multiply(high * step + zero, x, column + 32, live, total, COLUMNS)
    else:
        for start in range(0, COLUMNS, BLOCK):
            column = start + tl.arange(0, BLOCK)
            weights = tl.load(values + row[:, None] * COLUMNS + column, mask=column[None, :] < COLUMNS, other=0)
            if FORMAT == "int8":
                weights = small_float(weights)
            total = _multiply(weights, x, column, live, total, COLUMNS)
        if FORMAT == "int8":
            total *= tl.load(scales + row)[:, None]
    return total


@triton.jit(do_not_specialize=["tokens", "rows", "pairs_per_x"])
def _gemm(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    pairs_per_x: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(output, rows - 1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    live = token < tokens
    source, target = token, token
    if chosen is not None:
        # This program serves one expert, and finds the tokens that chose it.
        expert = tl.program_id(2)
        target = tl.full((TOKENS,), -1, tl.int32)
        for slot in tl.static_range(TOP_K):
            pair = token * TOP_K + slot
            target = tl.where(tl.load(chosen + pair, mask=live, other=-1) == expert, pair, target)
        if tl.max(target) < 0:
            return
        live = target >= 0
        source = target // pairs_per_x
        row += expert * rows
    total = _product(x + source.to(tl.int64) * COLUMNS, live, values, scales, row, FORMAT, COLUMNS, BLOCK)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[:, None]
    places = out + target[None, :].to(tl.int64) * rows + output[:, None]
    tl.store(places, total.to(out.dtype.element_ty), mask=live[None, :] & (output[:, None] < rows))


def gemm(x: Tensor, matrix: Matrix, chosen: Tensor | None, out: Tensor) -> None:
    """`out` has a row for each token, or for each entry of `chosen`; runs of those share a row of `x`."""
    tokens, top_k = (len(x), 1) if chosen is None else chosen.shape
    tile = gemm_tile(matrix, x.element_size(), describe(x.device))
    grid = (-(-tokens // tile.tokens), -(-matrix.rows // tile.rows), 1 if chosen is None else len(matrix.values))
    pointers = x, matrix.values, matrix.scales, matrix.bias, chosen, out
    constants = matrix.format, matrix.columns, top_k, tile.tokens, tile.rows, tile.block
    _gemm[grid](*pointers, tokens, matrix.rows, len(out) // len(x), *constants, num_stages=tile.stages)
