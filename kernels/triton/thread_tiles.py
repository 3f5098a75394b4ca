"""The tile loaders' weights, dealt out so that each thread has a row and 32 columns of its own."""

import triton
import triton.language as tl

from .compression import BLOCK_RUNS, weight_pairs
from .tiles import INTERPRETED, code_bits, code_pairs, decoded, small_float, step_and_zero


@triton.jit
def _narrowed(even: tl.tensor, odd: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Joined, and rounded two at a time. Triton's own conversion to bfloat16 runs at an eighth of that rate."""
    if DTYPE.is_bf16() and not INTERPRETED:
        operands = even.to(tl.float32), odd.to(tl.float32)
        both = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", operands, tl.int32, True, 1)
        joined = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    else:
        joined = tl.join(even.to(DTYPE), odd.to(DTYPE))
    return joined


@triton.jit
def thread_weights(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    quarter: tl.tensor,
    columns: tl.tensor,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Four times (THREADS, 8) weights. Each thread has a row, and its quarter of the 128 columns from `first`."""
    THREADS: tl.constexpr = row.shape[0]
    eights: tl.tuple = ()
    if LAYOUT.scales == "headers":
        runs = columns // 32
        run = tl.minimum(first // 32 + quarter, runs - 1)
        header = tl.load(scales + row * tl.cdiv(runs, BLOCK_RUNS) + run // BLOCK_RUNS)[:, None]
        start, run = (values + row * (runs * 16))[:, None], run[:, None]
        pairs = weight_pairs(start, header, run // BLOCK_RUNS, runs, run % BLOCK_RUNS, tl.arange(0, 4)[None, :])
        for part in tl.static_range(4):
            eight = tl.join(pairs[part].to(tl.int16), (pairs[part] >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
            eights += (tl.reshape(eight, (THREADS, 8)),)
    else:
        BITS: tl.constexpr = code_bits(LAYOUT.bits, LAYOUT.table)
        pairs = code_pairs(values, row, first // 32 + quarter, columns // 32, LAYOUT, 1, False)
        steps, zeros = step_and_zero(scales, row, first // 32 + quarter, columns // 32, LAYOUT, 1, False)
        for part in tl.static_range(4):
            step, zero = steps[part // 2], zeros[part // 2]
            if BITS <= 6:
                eight = decoded(pairs[part], step, zero, LAYOUT, DTYPE, not INTERPRETED)
            else:  # scaled before they are joined, or Triton would spread each thread's over two
                even, odd = small_float(pairs[part] & (1 << BITS) - 1), small_float(pairs[part] >> 16 & (1 << BITS) - 1)
                eight = _narrowed(even * step + zero, odd * step + zero, DTYPE)
            eights += (tl.reshape(eight, (THREADS, 8)),)
    return eights
