"""Rounds tokens to fp8 or int8. A NaN reaches its token's step, and so the answer."""

import triton
import triton.language as tl
from torch import Tensor

from .launcher import Launcher, take_short_turn

_INT8_BLOCK = 2048
_LEAST_SIZE = tl.constexpr(32 << 23)  # the bits of 2**-95, so that a token of zeros has a step


@triton.jit
def fp8_tokens(x: tl.tensor) -> tl.tuple:
    """Of float32 (tokens, columns): the codes, and the steps as (tokens, 1).

    The largest value comes out exact. With a power of two for a step, SmolLM2's KL was a quarter higher.
    """
    # As integers, sizes keep their order and NaN is on top. A maximum of floats would ignore it.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True)
    step = tl.maximum(largest, _LEAST_SIZE).to(tl.float32, bitcast=True) / 448.0
    return (x * (1 / step)).to(tl.float8e4nv), step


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
    take_short_turn(EARLY)
    token = tl.program_id(0)
    x += token.to(tl.int64) * COLUMNS
    codes += token.to(tl.int64) * COLUMNS
    if GROUP == 0:
        column = tl.arange(0, BLOCK)[None, :]
        whole, only_step = fp8_tokens(tl.load(x + column, mask=column < COLUMNS, other=0.0).to(tl.float32))
        tl.store(codes + column, whole, mask=column < COLUMNS)
        tl.store(steps + token, tl.sum(only_step))
    else:
        for start in range(0, COLUMNS, BLOCK):
            group = start // GROUP + tl.arange(0, BLOCK // GROUP)
            place = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
            block = tl.load(x + place, mask=place < COLUMNS, other=0.0).to(tl.float32)
            step = tl.maximum(tl.max(tl.abs(block), 1) / 127.0, 1e-30) + tl.sum(block * 0, 1)  # which keeps a NaN
            tl.store(steps + group * tokens + token, step, mask=group * GROUP < COLUMNS)
            nearest = (block * (1 / step)[:, None] + 12582912.0).to(tl.int32, bitcast=True)  # in the sum's lowest bits
            tl.store(codes + place, nearest.to(tl.int8), mask=place < COLUMNS)


def round_inputs(x: Tensor, group: int, codes: Tensor, steps: Tensor) -> None:
    """To int8 with a step for each group of columns, laid out as (groups, tokens). Without groups, to fp8."""
    tokens, columns = x.shape
    block = _INT8_BLOCK if group else 1 << (columns - 1).bit_length()
    warps = min(max(block // 1024, 4), 16)
    _round_inputs.early((tokens, 1, 1), (x, codes, steps), (tokens,), (columns, group, block), num_warps=warps)
