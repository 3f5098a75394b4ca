"""Many tokens times an 8-bit matrix on the 8-bit tensor cores. The tokens are rounded to that type first."""

from collections.abc import Iterator
from itertools import accumulate
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import rounded_tiles
from ..reference.linear import INPUT_GROUPS
from .activation import gate_pairs
from .launcher import Launcher, take_turn
from .persistent_gemm import persistent_gemm, tile_place
from .rounding import round_inputs
from .tiles import small_float

_BAND = tl.constexpr(8)  # blocks of tokens that take their turn at the same weights, which stay in the cache


@Launcher
@triton.jit(
    do_not_specialize=["first", "tokens", "rows", "columns", "out_stride"],
    do_not_specialize_on_alignment=["steps", "scales", "bias"],
)
def _rounded_gemm(
    codes: tl.tensor,
    steps: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out_stride: tl.tensor,
    MULTIPLE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tl.static_assert(GROUP + LAYOUT.group == 0 or GROUP + LAYOUT.group == BLOCK)
    # This tells the compiler that rows are aligned.
    rows, columns = rows // MULTIPLE * MULTIPLE, columns // MULTIPLE * MULTIPLE
    out_stride = out_stride // MULTIPLE * MULTIPLE
    token_block, row_block = tile_place(tl.program_id(0), tl.cdiv(tokens - first, TOKENS), tl.cdiv(rows, ROWS), _BAND)
    target = first + token_block * TOKENS + tl.arange(0, TOKENS)
    token, row = tl.minimum(target, tokens - 1), tl.minimum(row_block * ROWS + tl.arange(0, ROWS), rows - 1)
    if ACTIVATION is not None:  # each gate's row beside its up projection's, so that one thread has both sums
        row = row // 2 + row % 2 * (rows // 2)
    take_turn(EARLY)
    place = tl.arange(0, BLOCK)
    inputs = codes + token[:, None] * columns + place[None, :]
    weights = values + row[None, :].to(tl.int64) * columns + place[:, None]
    # A scale that changes from block to block goes on the first axis, where each thread needs only a few.
    total = tl.zeros((TOKENS, ROWS) if LAYOUT.group == 0 else (ROWS, TOKENS), tl.float32)
    for block in range(tl.cdiv(columns, BLOCK)):
        left = columns - block * BLOCK
        some = tl.load(inputs + block * BLOCK, mask=place[None, :] < left, other=0.0)
        tile = tl.load(weights + block * BLOCK, mask=place[:, None] < left, other=0.0)
        if LAYOUT.group > 0:
            total += tl.dot(tile.T, some.T) * tl.load(scales + row * tl.cdiv(columns, BLOCK) + block)[:, None]
        elif GROUP > 0:
            sums = small_float(tl.dot(some, tile, out_dtype=tl.int32))
            total += sums * tl.load(steps + block * tokens + token)[:, None]
        else:
            total = tl.dot(some, tile, total)
    result = total.T if LAYOUT.group > 0 else total * tl.load(scales + row)[None, :]
    if GROUP == 0:
        result *= tl.load(steps + token)[:, None]
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        result = gate_pairs(tl.reshape(result, (TOKENS, ROWS // 2, 2)), ACTIVATION, out.dtype.element_ty)
        rows //= 2
    output = row_block * result.shape[1] + tl.arange(0, result.shape[1])
    places = out + target[:, None].to(tl.int64) * out_stride + output[None, :]
    tl.store(places, result.to(out.dtype.element_ty), mask=(target[:, None] < tokens) & (output[None, :] < rows))


def rounded_product(codes: Tensor, steps: Tensor, matrix: Matrix, activation: str | None, out: Tensor) -> None:
    sizes, values = (matrix.rows, matrix.columns, out.stride(0)), matrix.values.view(codes.dtype)
    multiple, group = 1 if gcd(*sizes) % 16 else 16, INPUT_GROUPS[matrix.format]
    # An empty grid compiles, and launches nothing.
    for tile, first, end in rounded_tiles(matrix, len(codes), describe(codes.device)):
        if tile.persistent and gcd(multiple, values.data_ptr(), out.data_ptr()) == 16:
            persistent_gemm(codes, steps, matrix, activation, out, tile, end)
            continue
        _rounded_gemm.early(
            (-((first - end) // tile.tokens) * -(-matrix.rows // tile.rows), 1, 1),
            (codes, steps, values, matrix.scales, matrix.bias, out),
            (first, end, *sizes),
            (multiple, matrix.layout, activation, group, tile.tokens, tile.rows, tile.block),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def in_turns(tokens: int, room: Tensor, *needs: tuple[torch.dtype, int]) -> Iterator[tuple[slice, list[Tensor]]]:
    """As many tokens at a time as `room` has bytes for, each with so many values of each type."""
    sizes = [dtype.itemsize * count for dtype, count in needs]
    most = len(room) // sum(sizes) // 16 * 16
    for first in range(0, tokens, most):
        some = min(most, tokens - first)
        places = zip(accumulate(sizes, initial=0), sizes, needs, strict=False)
        yield (
            slice(first, first + some),
            [room[most * at : most * at + some * size].view(kind).view(some, -1) for at, size, (kind, _) in places],
        )


def rounded_gemm(x: Tensor, matrix: Matrix, activation: str | None, room: Tensor, out: Tensor) -> None:
    group, columns = INPUT_GROUPS[matrix.format], matrix.columns
    needs = (torch.int8 if group else torch.float8_e4m3fn, columns), (torch.float32, -(-columns // (group or columns)))
    for some, (codes, steps) in in_turns(len(x), room, *needs):
        round_inputs(x[some], group, codes, steps)
        rounded_product(codes, steps, matrix, activation, out[some])
