"""Rounds tokens to 8 bits. fp8's steps are powers of two, so that a token's parts can be rounded apart and joined."""

import triton
import triton.language as tl
from torch import Tensor

from .launcher import Launcher, take_short_turn

PART_COLUMNS = 32  # that share an exponent until they are joined
_PART, _BLOCK = tl.constexpr(PART_COLUMNS), 2048
_LEAST_SIZE = tl.constexpr(32 << 23)  # the bits of 2**-95, so that a token of zeros has a step
_SPOILT = tl.constexpr(255)  # the exponent of NaN and infinity, which must reach the answer


@triton.jit
def _size_bits(x: tl.tensor) -> tl.tensor:
    """They order as the sizes do, with NaN on top, which a maximum of floats would ignore."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _exponent(largest: tl.tensor) -> tl.tensor:
    """As float32 stores it, of 256 steps. fp8's largest number is 1.75 times 256."""
    return tl.maximum(tl.minimum(largest, 0x7F800000) + 0x1FFFFF >> 23, 16)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def fp8_step(exponent: tl.tensor) -> tl.tensor:
    return tl.where(exponent == _SPOILT, float("nan"), _power(exponent - 8))


@triton.jit
def fp8_rows(x: tl.tensor) -> tl.tuple:
    """Of float32 (tokens, columns): the codes, and each token's exponent as (tokens, 1)."""
    exponent = _exponent(tl.max(_size_bits(x), axis=1, keep_dims=True))
    return (x * _power(262 - exponent)).to(tl.float8e4nv), exponent


@triton.jit
def fp8_tokens(x: tl.tensor) -> tl.tuple:
    """Of float32 (tokens, columns): the codes, and the steps as (tokens, 1). A NaN reaches its token's step."""
    # As integers, sizes keep their order and NaN is on top. A maximum of floats would ignore it.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True)
    step = tl.maximum(largest, _LEAST_SIZE).to(tl.float32, bitcast=True) / 448.0
    return (x * (1 / step)).to(tl.float8e4nv), step


@triton.jit
def store_exponents(
    exponents: tl.tensor,
    exponent: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """For each part of a tile that is `WIDTH` wide and begins at column `first`."""
    parts, part = tl.cdiv(columns, _PART), first // _PART + tl.arange(0, WIDTH // _PART)[None, :]
    tl.store(exponents + token[:, None] * parts + part, exponent, mask=(token[:, None] < tokens) & (part < parts))


@Launcher
@triton.jit
def _join_parts(
    codes: tl.tensor,
    exponents: tl.tensor,
    steps: tl.tensor,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_short_turn(EARLY)
    token, part = tl.program_id(0), tl.arange(0, triton.next_power_of_2(PARTS))[:, None]
    own = tl.load(exponents + token * PARTS + part, mask=part < PARTS, other=0).to(tl.int32)
    top, column = tl.max(own), part * _PART + tl.arange(0, _PART)[None, :]
    tl.store(steps + token, fp8_step(top))
    places, smaller = codes + token.to(tl.int64) * COLUMNS + column, (own < top) & (column < COLUMNS)
    shrunk = tl.load(places, mask=smaller).to(tl.float16) * _power(tl.maximum(127 + own - top, 0)).to(tl.float16)
    tl.store(places, shrunk.to(tl.float8e4nv), mask=smaller)


def join_parts(codes: Tensor, exponents: Tensor, steps: Tensor) -> None:
    """Brings each token's parts to their largest exponent. Only codes too small for fp8's normal range lose a bit."""
    tokens, columns = codes.shape
    parts = -(-columns // PART_COLUMNS)
    _join_parts.early((tokens, 1, 1), (codes, exponents, steps), (), (columns, parts), num_warps=8)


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
        whole, steps_of = fp8_tokens(tl.load(x + column, mask=column < COLUMNS, other=0.0).to(tl.float32))
        tl.store(codes + column, whole, mask=column < COLUMNS)
        tl.store(steps + token, tl.sum(steps_of))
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
    block = _BLOCK if group else 1 << (columns - 1).bit_length()
    warps = min(max(block // 1024, 4), 16)
    _round_inputs.early((tokens, 1, 1), (x, codes, steps), (tokens,), (columns, group, block), num_warps=warps)
