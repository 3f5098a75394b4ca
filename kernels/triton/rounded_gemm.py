"""Many tokens times an 8-bit matrix on the 8-bit tensor cores. The tokens are rounded to that type first."""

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
from .launcher import Launcher, take_short_turn, take_turn
from .tiles import small_float

_ROUNDED_BLOCK = 2048
_BAND = tl.constexpr(8)  # blocks of tokens that take their turn at the same weights, which stay in the cache


@triton.jit
def _step(size: tl.tensor, spoilt: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """A maximum ignores NaN, and a NaN must reach the answer: `spoilt` is NaN or zero."""
    return tl.maximum(size / (127.0 if TYPE.is_int() else 448.0), 1e-30) + spoilt


@triton.jit
def _rounded(scaled: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE.is_int():
        scaled = (scaled + 12582912.0).to(tl.int32, bitcast=True)  # the sum's lowest bits are the nearest integer
    return scaled.to(TYPE)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _round_inputs(
    x: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = codes.dtype.element_ty
    take_short_turn(EARLY)
    token = tl.program_id(0)
    x += token.to(tl.int64) * COLUMNS
    codes += token.to(tl.int64) * COLUMNS
    if GROUP == 0:
        size, spoilt = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, COLUMNS, BLOCK):
            column = start + tl.arange(0, BLOCK)
            some = tl.load(x + column, mask=column < COLUMNS, other=0.0).to(tl.float32)
            size, spoilt = tl.maximum(size, tl.abs(some)), spoilt + some * 0
        step = _step(tl.max(size), tl.sum(spoilt), TYPE)
        tl.store(steps + token, step)
        for start in range(0, COLUMNS, BLOCK):
            column = start + tl.arange(0, BLOCK)
            some = tl.load(x + column, mask=column < COLUMNS, other=0.0).to(tl.float32)
            tl.store(codes + column, _rounded(some * (1 / step), TYPE), mask=column < COLUMNS)
    else:
        for start in range(0, COLUMNS, BLOCK):
            group = start // GROUP + tl.arange(0, BLOCK // GROUP)
            place = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
            block = tl.load(x + place, mask=place < COLUMNS, other=0.0).to(tl.float32)
            each = _step(tl.max(tl.abs(block), 1), tl.sum(block * 0, 1), TYPE)
            tl.store(steps + group * tokens + token, each, mask=group * GROUP < COLUMNS)
            tl.store(codes + place, _rounded(block * (1 / each)[:, None], TYPE), mask=place < COLUMNS)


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
    take_turn(EARLY)
    band, within = tl.program_id(0) // (_BAND * tl.cdiv(rows, ROWS)), tl.program_id(0) % (_BAND * tl.cdiv(rows, ROWS))
    height = tl.minimum(tl.cdiv(tokens - first, TOKENS) - band * _BAND, _BAND)
    target = first + (band * _BAND + within % height) * TOKENS + tl.arange(0, TOKENS)
    token, row = tl.minimum(target, tokens - 1), tl.minimum(within // height * ROWS + tl.arange(0, ROWS), rows - 1)
    if ACTIVATION is not None:  # each gate's row beside its up projection's, so that one thread has both sums
        row = row // 2 + row % 2 * (rows // 2)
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
    output = within // height * result.shape[1] + tl.arange(0, result.shape[1])
    places = out + target[:, None].to(tl.int64) * out_stride + output[None, :]
    tl.store(places, result.to(out.dtype.element_ty), mask=(target[:, None] < tokens) & (output[None, :] < rows))


def rounded_gemm(x: Tensor, matrix: Matrix, activation: str | None, room: Tensor, out: Tensor) -> None:
    """`room` is bytes of workspace. Tokens that do not fit in it together take turns."""
    gpu, group, columns = describe(x.device), INPUT_GROUPS[matrix.format], matrix.columns
    kind = torch.int8 if matrix.format == "int8" else torch.float8_e4m3fn
    step_bytes = 4 * (-(-columns // group) if group else 1)
    most = len(room) // (columns + step_bytes) // 16 * 16
    steps, codes = room[: most * step_bytes].view(torch.float32), room[most * step_bytes :].view(kind)
    sizes, values = (matrix.rows, columns, out.stride(0)), matrix.values.view(kind)
    multiple = 1 if gcd(*sizes) % 16 else 16
    for some, results in zip(x.split(most), out.split(most), strict=True):
        tokens = len(some)
        _round_inputs.early((tokens, 1, 1), (some, codes, steps), (tokens,), (columns, group, _ROUNDED_BLOCK))
        for tile, first, end in rounded_tiles(matrix, tokens, gpu):  # an empty grid compiles, and launches nothing
            _rounded_gemm.early(
                (-((first - end) // tile.tokens) * -(-matrix.rows // tile.rows), 1, 1),
                (codes, steps, values, matrix.scales, matrix.bias, results),
                (first, end, *sizes),
                (multiple, matrix.layout, activation, group, tile.tokens, tile.rows, tile.block),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
