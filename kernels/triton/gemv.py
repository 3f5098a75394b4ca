"""One token times a matrix, or each token times its chosen experts. Memory bandwidth is the limit."""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import gemv_tile, lanes
from .activation import activate

# A small integer's bits, read as a float, are that integer times 2**-149. So codes need no conversion:
# x is scaled up before it meets them, and the sum is scaled by the rest.
_BEFORE = tl.constexpr(2.0**90)
_AFTER = tl.constexpr(2.0**59)
# Weights are read once a token, and should not push the activations out of the cache.
_ONCE = tl.constexpr("evict_first")
_RUN = tl.constexpr(8)  # neighbouring values that one thread reads


@triton.jit
def _load(
    pointers: tl.tensor, index: tl.tensor, END: tl.constexpr, WHOLE: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    """`WHOLE` promises that every index is below `END`."""
    if WHOLE:
        loaded = tl.load(pointers + index, eviction_policy=EVICT)
    else:
        loaded = tl.load(pointers + index, mask=index < END, other=0, eviction_policy=EVICT)
    return loaded


@triton.jit
def _sum_runs(terms: tl.tensor) -> tl.tensor:
    """Add up each run of columns that one thread holds."""
    return tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // _RUN, _RUN)), axis=2)


@triton.jit
def step_and_zero(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An int4 group's step, and the weight of its code 0, from two bfloat16 read as one int32."""
    step = (scales << 16).to(tl.float32, bitcast=True)
    return step, (scales & -65536).to(tl.float32, bitcast=True) - 8 * step


@triton.jit
def low_column(byte: tl.tensor) -> tl.tensor:
    """The column of an int4 byte's low code. That of its high code is 32 further on."""
    return byte // 32 * 64 + byte % 32


@triton.jit
def small_float(integer: tl.tensor) -> tl.tensor:
    """Two additions, which are several times quicker than the conversion instruction."""
    return (integer.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def _wide_rows(
    x: tl.tensor, values: tl.tensor, row: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((row.shape[0], BLOCK // _RUN), tl.float32)
    for start in tl.static_range(0, COLUMNS, BLOCK):
        column = start + tl.max_contiguous(tl.arange(0, BLOCK), _RUN)[None, :]
        weights = _load(values + row[:, None] * COLUMNS, column, COLUMNS, start + BLOCK <= COLUMNS, _ONCE)
        inputs = _load(x, column, COLUMNS, start + BLOCK <= COLUMNS, None).to(tl.float32)
        total += _sum_runs((small_float(weights) if weights.dtype == tl.int8 else weights.to(tl.float32)) * inputs)
    return tl.sum(total, axis=1)


@triton.jit
def _int4_rows(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    GROUPS: tl.constexpr = (COLUMNS + 63) // 64
    starts = values + row[:, None] * (GROUPS * 32)
    total = tl.zeros((row.shape[0], BLOCK // _RUN), tl.float32)
    for start in tl.static_range(0, GROUPS * 32, BLOCK):
        byte = start + tl.max_contiguous(tl.arange(0, BLOCK), _RUN)[None, :]
        group = start // 32 + tl.arange(0, BLOCK // _RUN)[None, :] // (32 // _RUN)
        both = _load(starts, byte, GROUPS * 32, start + BLOCK <= GROUPS * 32, _ONCE).to(tl.int32)
        # Loaded flat, each scale lands in the thread that holds its codes. Past the last group x is zero.
        places = tl.reshape(row[:, None] * GROUPS + tl.minimum(group, GROUPS - 1), (total.numel,))
        step, zero = step_and_zero(tl.reshape(tl.load(scales.to(tl.pointer_type(tl.int32)) + places), total.shape))
        column = 2 * start + low_column(tl.arange(0, BLOCK))[None, :]
        x_low = _load(x, column, COLUMNS, 2 * (start + BLOCK) <= COLUMNS, None).to(tl.float32)
        x_high = _load(x, column + 32, COLUMNS, 2 * (start + BLOCK) <= COLUMNS, None).to(tl.float32)
        # A byte is low + 16 * high, so the high code never has to be cut out.
        for_both = x_high * (_BEFORE / 16)
        coded = _sum_runs(both.to(tl.float32, bitcast=True) * for_both)
        coded += _sum_runs((both & 15).to(tl.float32, bitcast=True) * (x_low * _BEFORE - for_both))
        total += coded * step
        total += _sum_runs(x_low + x_high) * (1 / _AFTER) * zero
    return tl.sum(total, axis=1) * _AFTER


@triton.jit(do_not_specialize=["outputs", "pairs_per_x"])
def _gemv(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    pairs_per_x: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    # With an activation, each output takes two rows: its gate's, and the up projection's `outputs` further on.
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    first = tl.program_id(0) * (ROWS // PARTS)
    index = tl.arange(0, ROWS)
    row = (tl.minimum(first + index // PARTS, outputs - 1) + index % PARTS * outputs).to(tl.int64)
    if chosen is not None:
        pair = tl.program_id(1)
        row += tl.load(chosen + pair) * (PARTS * outputs)
        x += pair // pairs_per_x * COLUMNS
        out += pair * outputs
    if FORMAT == "int4":
        result = _int4_rows(x, values, scales, row, COLUMNS, BLOCK)
    elif FORMAT == "int8":
        result = tl.load(scales + row) * _wide_rows(x, values, row, COLUMNS, BLOCK)
    else:
        result = _wide_rows(x, values, row, COLUMNS, BLOCK)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)
    if ACTIVATION is not None:
        # Rounded where separate modules would round.
        gate, up = tl.split(tl.reshape(result.to(DTYPE).to(tl.float32), (ROWS // 2, 2)))
        result = activate(gate, ACTIVATION).to(DTYPE).to(tl.float32) * up
    output = first + tl.arange(0, ROWS // PARTS)
    tl.store(out + output, result.to(DTYPE), mask=output < outputs)


def gemv(x: Tensor, matrix: Matrix, activation: str | None, chosen: Tensor | None, out: Tensor) -> None:
    """`out` has one row, or one for each entry of `chosen`; runs of those share a row of `x`."""
    pairs, outputs = out.shape
    tile = gemv_tile(matrix)
    warps = max(tile.block // _RUN.value // lanes(describe(x.device)), 1)
    pointers = x, matrix.values, matrix.scales, matrix.bias, chosen, out
    constants = matrix.format, matrix.columns, activation, tile.rows, tile.block
    _gemv[-(-matrix.rows // tile.rows), pairs](*pointers, outputs, pairs // len(x), *constants, num_warps=warps)
