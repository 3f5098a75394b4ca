"""One token times a matrix, or each token times its chosen experts. Memory bandwidth is the limit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import Gpu, describe
from ..profiles.matmul_tiles import gemv_tile, has_e4m3, lanes
from .activation import gate_pairs
from .compression import BLOCK_RUNS, weight_pairs
from .launcher import Launcher, take_turn
from .tiles import code_bits, code_pairs, plain_floats, step_and_zero

# A small integer's bits, read as a float, are that integer times 2**-149. So codes need no conversion:
# x is scaled up before it meets them, and the sum is scaled by the rest.
_BEFORE = tl.constexpr(2.0**90)
_AFTER = tl.constexpr(2.0**59)
_RUN = tl.constexpr(8)  # neighbouring values that one load gives a thread


def stored_values(matrix: Matrix, gpu: Gpu) -> Tensor:
    """With fp8's own type where the GPU converts it."""
    native = matrix.format.startswith("fp8") and has_e4m3(gpu)
    return matrix.values.view(torch.float8_e4m3fn) if native else matrix.values


@triton.jit
def _load(
    pointers: tl.tensor, index: tl.tensor, END: tl.constexpr, WHOLE: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    """`WHOLE` promises that every index is below `END`."""
    if WHOLE:
        loaded = tl.load(pointers + index, eviction_policy=EVICT)
    else:
        loaded = tl.load(pointers + index, mask=index < END, other=0.0, eviction_policy=EVICT)
    return loaded


@triton.jit
def _plain_rows(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = row.shape[0]
    BLOCK: tl.constexpr = THREADS * _RUN
    starts, place = values + row[:, None] * COLUMNS, tl.max_contiguous(tl.arange(0, BLOCK), _RUN)[None, :]
    weights = _load(starts, place, COLUMNS, BLOCK <= COLUMNS, "evict_first")
    take_turn(EARLY)
    total = tl.zeros((ROWS, THREADS), tl.float32)
    for start in tl.static_range(0, COLUMNS, BLOCK):
        if start > 0:
            weights = _load(starts, start + place, COLUMNS, start + BLOCK <= COLUMNS, "evict_first")
        inputs = _load(x, start + place, COLUMNS, start + BLOCK <= COLUMNS, None).to(tl.float32)
        sums = tl.sum(tl.reshape(plain_floats(weights).to(tl.float32) * inputs, (ROWS, THREADS, _RUN)), axis=2)
        if LAYOUT.group > 0:
            groups = (COLUMNS + LAYOUT.group - 1) // LAYOUT.group
            group = tl.minimum((start + tl.arange(0, THREADS) * _RUN) // LAYOUT.group, groups - 1)
            places = tl.reshape(row[:, None] * groups + group[None, :], (ROWS * THREADS,))
            sums *= tl.reshape(tl.load(scales + places), (ROWS, THREADS))
        total += sums
    return tl.sum(total, axis=1)


@triton.jit
def _coded_terms(
    parts: tl.tensor, x_even: tl.tensor, x_odd: tl.tensor, total: tl.tensor, LAYOUT: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = code_bits(LAYOUT.bits, LAYOUT.table)
    if BITS <= 8:
        # A pair is even + 65536 * odd, so the odd code never has to be cut out. Nor does a byte's high nibble move.
        LIFT: tl.constexpr = 4 * (PART % 2) if BITS <= 4 else 0
        MASK: tl.constexpr = (1 << BITS) - 1 << LIFT
        pairs, for_pair = parts[PART - LIFT // 4], x_odd * (_BEFORE / (65536 << LIFT))
        total += (pairs & MASK * 0x10001).to(tl.float32, bitcast=True) * for_pair
        # The even code is masked where it lies, in a half's first byte or its second.
        even = parts[PART % 2 - LIFT // 4] & MASK << PART // 2 * 8
        for_even = (x_even * (_BEFORE / (1 << LIFT)) - for_pair) * (1 / 256 if PART > 1 else 1.0)
        total += even.to(tl.float32, bitcast=True) * for_even
    else:
        total += (parts[PART] & 65535).to(tl.float32, bitcast=True) * (x_even * _BEFORE)
        total += (parts[PART] >> 16 & 65535).to(tl.float32, bitcast=True) * (x_odd * _BEFORE)
    return total


@triton.jit
def _coded_rows(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tensor:
    """Each thread takes one run of 32 columns at a time."""
    ROWS: tl.constexpr = row.shape[0]
    RUNS: tl.constexpr = (COLUMNS + 31) // 32
    PARTS: tl.constexpr = 2 if LAYOUT.group == 16 else 4  # that share a step
    place = tl.arange(0, THREADS * _RUN)[None, :]
    place = place // _RUN * 32 + place % _RUN
    total = tl.zeros((ROWS, THREADS), tl.float32)
    for first in tl.static_range(0, RUNS, THREADS):
        pairs = code_pairs(values, row, first, RUNS, LAYOUT, THREADS, False)
        steps, zeros = step_and_zero(scales, row, first, RUNS, LAYOUT, THREADS, False)
        take_turn(EARLY and first == 0)
        for half in tl.static_range(4 // PARTS):
            coded, inputs = tl.zeros((ROWS, THREADS, 4), tl.float32), tl.zeros((1, THREADS, 4), tl.float32)
            for part in tl.static_range(half * PARTS, (half + 1) * PARTS):
                eight = _load(x, first * 32 + part * _RUN + place, COLUMNS, (first + THREADS) * 32 <= COLUMNS, None)
                x_even, x_odd = tl.split(tl.reshape(eight.to(tl.float32), (1, THREADS, 4, 2)))
                coded = _coded_terms(pairs, x_even, x_odd, coded, LAYOUT, part)
                inputs += x_even + x_odd
            total += tl.sum(coded, axis=2) * tl.reshape(steps[half], (ROWS, THREADS))
            total += tl.sum(inputs, axis=2) * (1 / _AFTER) * tl.reshape(zeros[half], (ROWS, THREADS))
    return tl.sum(total, axis=1) * _AFTER


@triton.jit
def _compressed_rows(
    x: tl.tensor,
    words: tl.tensor,
    headers: tl.tensor,
    row: tl.tensor,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tensor:
    """Each thread takes one run of 32 columns at a time."""
    RUNS: tl.constexpr = COLUMNS // 32
    BLOCK: tl.constexpr = BLOCK_RUNS.value
    row, word, place = row[:, None], tl.arange(0, THREADS * 4)[None, :], tl.arange(0, THREADS * _RUN)[None, :]
    place = place // _RUN * 32 + place % _RUN
    total = tl.zeros((row.shape[0], THREADS * 4), tl.float32)
    for first in tl.static_range(0, RUNS, THREADS):
        if first % BLOCK == 0:
            header = tl.load(headers + row * tl.cdiv(RUNS, BLOCK) + first // BLOCK)
        run = first % BLOCK + word // 4
        pairs = weight_pairs(words + row * (COLUMNS // 2), header, first // BLOCK, RUNS, run, word % 4)
        take_turn(EARLY and first == 0)
        for part in tl.static_range(4):
            eight = _load(x, first * 32 + part * _RUN + place, COLUMNS, (first + THREADS) * 32 <= COLUMNS, None)
            x_even, x_odd = tl.split(tl.reshape(eight.to(tl.float32), (1, THREADS * 4, 2)))
            total += (pairs[part] << 16).to(tl.float32, bitcast=True) * x_even
            total += (pairs[part] & -65536).to(tl.float32, bitcast=True) * x_odd
    return tl.sum(total, axis=1)


@triton.jit
def place_in_stack(expert: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return expert if slots is None else tl.load(slots + expert)


@Launcher
@triton.jit(
    do_not_specialize=["outputs", "pairs_per_x"], do_not_specialize_on_alignment=["scales", "bias", "slots", "out"]
)
def _gemv(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    pairs_per_x: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    # With an activation, each output takes two rows: its gate's, and the up projection's `outputs` further on.
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    first = tl.program_id(0) * (ROWS // PARTS)
    index = tl.arange(0, ROWS)
    row = (tl.minimum(first + index // PARTS, outputs - 1) + index % PARTS * outputs).to(tl.int64)
    if chosen is not None:
        take_turn(EARLY)
        pair = tl.program_id(1)
        row += place_in_stack(tl.load(chosen + pair), slots) * (PARTS * outputs)
        x += pair // pairs_per_x * COLUMNS
        out += pair * outputs
    if LAYOUT.scales == "headers":
        result = _compressed_rows(x, values, scales, row, COLUMNS, THREADS, EARLY)
    elif LAYOUT.low > 0:
        result = _coded_rows(x, values, scales, row, LAYOUT, COLUMNS, THREADS, EARLY and chosen is None)
    else:
        scale = tl.load(scales + row) if LAYOUT.scales == "row" else 1.0
        result = scale * _plain_rows(x, values, scales, row, LAYOUT, COLUMNS, THREADS, EARLY and chosen is None)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)
    if ACTIVATION is not None:
        result = gate_pairs(tl.reshape(result, (ROWS // 2, 2)), ACTIVATION, DTYPE)
    output = first + tl.arange(0, ROWS // PARTS)
    tl.store(out + output, result.to(DTYPE), mask=output < outputs)


def gemv(x: Tensor, matrix: Matrix, activation: str | None, chosen: Tensor | None, out: Tensor) -> None:
    """`out` has one row, or one for each entry of `chosen`; runs of those share a row of `x`."""
    (pairs, outputs), gpu = out.shape, describe(x.device)
    tile = gemv_tile(matrix, gpu)
    pointers = x, stored_values(matrix, gpu), matrix.scales, matrix.bias, matrix.slots, chosen, out
    constants = matrix.layout, matrix.columns, activation, *tile
    grid = -(-matrix.rows // tile.rows), pairs, 1
    _gemv.early(grid, pointers, (outputs, pairs // len(x)), constants, num_warps=tile.threads // lanes(gpu))
