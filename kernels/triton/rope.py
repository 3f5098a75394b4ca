"""Rotary embedding of Q and K in one launch, equal to the torch expression bit for bit."""

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from ..reference.rope import Pairing, Rounding
from .launcher import Launcher

_HEADS_AT_ONCE = 8


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, zero: tl.tensor, ROUND_TO: tl.constexpr) -> tl.tensor:
    product = a.to(tl.float32) * b.to(tl.float32)
    # Even when told not to, Blackwell's assembler fuses a product into the next sum, and AMD's into
    # the rounding, which loses the sign of a zero. Neither can see through this.
    hidden = (product.to(tl.int32, bitcast=True) ^ zero).to(tl.float32, bitcast=True)
    return hidden.to(ROUND_TO).to(tl.float32)


@triton.jit
def rotate(
    x: tl.tensor, partner: tl.tensor, cos: tl.tensor, sin: tl.tensor, zero: tl.tensor, ROUND_TO: tl.constexpr
) -> tl.tensor:
    """x * cos + partner * sin in float32, each product rounded to ROUND_TO.

    `zero` is a kernel argument of 0 listed in `do_not_specialize`. Launch with `enable_fp_fusion=False`.
    """
    return _product(x, cos, zero, ROUND_TO) + _product(partner, sin, zero, ROUND_TO)


@triton.jit
def _load_pairs(
    rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        dims = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(rows + dims, live & (dims < WIDTH))
        first, second = tl.split(both.reshape(both.shape[0], PAIRS, 2))
    else:
        dims = tl.arange(0, PAIRS)[None, :]
        first = tl.load(rows + dims, live & (dims < WIDTH // 2))
        second = tl.load(rows + WIDTH // 2 + dims, live & (dims < WIDTH // 2))
    return first, second


@Launcher
@triton.jit(
    do_not_specialize=[
        *("q_token", "q_head", "k_token", "k_head", "q_out_token", "q_out_head", "k_out_token", "k_out_head"),
        *("cos_token", "sin_token", "zero"),
    ]
)
def _qk_rope(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    q_out_token: tl.tensor,
    q_out_head: tl.tensor,
    k_out_token: tl.tensor,
    k_out_head: tl.tensor,
    cos_token: tl.tensor,
    sin_token: tl.tensor,
    zero: tl.tensor,
    UNIT: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROUND_EACH: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = triton.next_power_of_2(WIDTH // 2)
    ROUND_TO: tl.constexpr = q.dtype.element_ty if ROUND_EACH else tl.float32
    token = tl.program_id(0).to(tl.int64)
    whole = tl.full((1, 1), True, tl.int1)
    cos1, cos2 = _load_pairs(cos + token * cos_token * UNIT, whole, WIDTH, PAIRS, INTERLEAVED)
    sin1, sin2 = _load_pairs(sin + token * sin_token * UNIT, whole, WIDTH, PAIRS, INTERLEAVED)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None].to(tl.int64)
    for is_k in tl.static_range(2):
        if is_k:
            source = k + (token * k_token + head * k_head) * UNIT
            target = k_out + (token * k_out_token + head * k_out_head) * UNIT
            live = head < K_HEADS
        else:
            source = q + (token * q_token + head * q_head) * UNIT
            target = q_out + (token * q_out_token + head * q_out_head) * UNIT
            live = head < Q_HEADS
        x1, x2 = _load_pairs(source, live, WIDTH, PAIRS, INTERLEAVED)
        # Triton negates by subtracting from zero, which loses the sign of a zero.
        y1 = rotate(x1, x2.to(tl.float32) * -1.0, cos1.to(ROUND_TO), sin1.to(ROUND_TO), zero, ROUND_TO)
        y2 = rotate(x2, x1, cos2.to(ROUND_TO), sin2.to(ROUND_TO), zero, ROUND_TO)
        if INTERLEAVED:
            dims = tl.arange(0, 2 * PAIRS)[None, :]
            tl.store(target + dims, tl.interleave(y1, y2), live & (dims < WIDTH))
        else:
            dims = tl.arange(0, PAIRS)[None, :]
            tl.store(target + dims, y1, live & (dims < WIDTH // 2))
            tl.store(target + WIDTH // 2 + dims, y2, live & (dims < WIDTH // 2))
        if WIDTH < DIM:
            rest = WIDTH + tl.arange(0, triton.next_power_of_2(DIM - WIDTH))[None, :]
            tl.store(target + rest, tl.load(source + rest, live & (rest < DIM)), live & (rest < DIM))


def qk_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing, rounding: Rounding, q_out: Tensor, k_out: Tensor
) -> None:
    """The outputs' last dimension must be contiguous."""
    q, k, cos, sin = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, cos, sin))
    tokens, q_heads, dim = q.shape
    k_heads = k.shape[1]
    strides = (*q.stride()[:2], *k.stride()[:2], *q_out.stride()[:2], *k_out.stride()[:2], cos.stride(0), sin.stride(0))
    # Triton vectorises on strides that are multiples of 16, which 72 is not. So they travel in units.
    unit = gcd(8, *strides)
    _qk_rope(
        (tokens, -(-max(q_heads, k_heads) // _HEADS_AT_ONCE), 1),
        (q, k, q_out, k_out, cos, sin),
        (*[stride // unit for stride in strides], 0),
        (unit, q_heads, k_heads, dim, cos.shape[1], pairing == "interleaved", rounding == "each", _HEADS_AT_ONCE),
        num_warps=2 if dim <= 128 else 4,
        enable_fp_fusion=False,
    )
