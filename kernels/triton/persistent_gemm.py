"""Tokens times a matrix of their own type, on Hopper. A program loads its next tile while it ends one."""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import GemmTile
from .activation import activate, gate_pairs
from .launcher import Descriptor, Launcher, take_turn
from .tiles import INTERPRETED

_BAND_VALUES = 12 << 20  # of tokens that take their turn at the same weights, and stay in the cache meanwhile


@triton.jit
def tile_place(tile: tl.tensor, down: tl.tensor, across: tl.tensor, band: tl.tensor) -> tl.tuple:
    """Its block of tokens and of outputs. A band of token blocks meets all the weights before the next does."""
    top, within = tile // (band * across) * band, tile % (band * across)
    height = tl.minimum(down - top, band)
    return top + within % height, within // height


@triton.jit
def _scaled(
    sums: tl.tensor, step: tl.tensor, scales: tl.tensor, bias: tl.tensor, row: tl.tensor, end: tl.tensor
) -> tl.tensor:
    result = (
        sums if scales is None else sums * tl.load(scales + row, mask=row < end, other=0.0)[None, :] * step[:, None]
    )
    return result if bias is None else result + tl.load(bias + row, mask=row < end, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _activate_roughly(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """To 11 bits, of which fp8 keeps 4. The tensor cores wait while a tile ends, so each instruction counts."""
    if INTERPRETED or ACTIVATION == "sigmoid":
        return activate(x, ACTIVATION)
    else:
        half = 0.5 * x
        angle = half if ACTIVATION == "silu" else x * (0.7978845608028654 + 0.035677408136300125 * x * x)
        return half + half * tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", (angle,), tl.float32, False, 1
        )


@Launcher
@triton.jit(do_not_specialize=["tokens", "rows", "columns", "band"], do_not_specialize_on_alignment=["steps", "bias"])
def _persistent_gemm(
    weights: tl.tensor,  # with an activation, as gates and up projections
    codes: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor | None,  # these two are for fp8
    scales: tl.tensor | None,
    bias: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band: tl.tensor,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    HALF: tl.constexpr = ROWS // 2
    WIDTH: tl.constexpr = ROWS if ACTIVATION is None else HALF
    rows = rows // 16 * 16  # tells the compiler that scales load as vectors
    outputs = rows if ACTIVATION is None else rows // 16 * 8
    apart = HALF if ACTIVATION is None else outputs  # are a tile's two halves
    down, across = tl.cdiv(tokens, TOKENS), tl.cdiv(outputs, WIDTH)
    take_turn(EARLY)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        token_block, output_block = tile_place(tile, down, across, band)
        top, left = token_block * TOKENS, output_block * WIDTH
        total = tl.zeros((TOKENS, ROWS), tl.float32)
        for block in range(tl.cdiv(columns, BLOCK)):
            if ACTIVATION is None:
                some = weights.load([left, block * BLOCK])
            else:
                some = weights.load([0, left, block * BLOCK]).reshape(ROWS, BLOCK)
            total = tl.dot(codes.load([top, block * BLOCK]), some.T, total)
        token, row = top + tl.arange(0, TOKENS), left + tl.arange(0, HALF)
        step = None if steps is None else tl.load(steps + tl.minimum(token, tokens - 1))
        first, second = tl.split(tl.permute(tl.reshape(total, (TOKENS, 2, HALF)), (0, 2, 1)))
        first = _scaled(first, step, scales, bias, row, outputs)
        if ACTIVATION is None:
            out.store([top, left], first.to(out.dtype))
        second = _scaled(second, step, scales, bias, row + apart, rows)
        if ACTIVATION is None:
            out.store([top, left + HALF], second.to(out.dtype))
        elif scales is None:
            out.store([top, left], gate_pairs(tl.join(first, second), ACTIVATION, out.dtype).to(out.dtype))
        else:
            out.store([top, left], (_activate_roughly(first, ACTIVATION) * second).to(out.dtype))


def persistent_gemm(
    codes: Tensor,
    steps: Tensor | None,
    matrix: Matrix,
    activation: str | None,
    out: Tensor,
    tile: GemmTile,
    tokens: int,
) -> None:
    """Of the first `tokens`, which are all or whole tiles. Every tensor's rows start on 16 bytes."""
    values, rows, columns, half = matrix.values.view(codes.dtype), matrix.rows, matrix.columns, tile.rows // 2
    if activation:
        weights = Descriptor(values, [2, rows // 2, columns], [rows // 2 * columns, columns, 1], [2, half, tile.block])
    else:
        weights = Descriptor(values, values.shape, values.stride(), [tile.rows, tile.block])
    inputs = Descriptor(codes, codes.shape, codes.stride(), [tile.tokens, tile.block])
    results = Descriptor(out, out.shape, out.stride(), [tile.tokens, half])
    down, bands = -(-tokens // tile.tokens), tokens * columns // _BAND_VALUES + 1
    _persistent_gemm.early(
        (min(down * -(-rows // tile.rows), describe(codes.device).processors), 1, 1),
        (weights, inputs, results, steps, matrix.scales, matrix.bias),
        (tokens, rows, columns, -(-down // bands)),
        (activation, tile.tokens, tile.rows, tile.block),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
