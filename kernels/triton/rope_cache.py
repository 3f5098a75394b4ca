"""One token's way into attention: QK norm, RoPE and the cache write in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.norm import Norm
from .norm import inverse_rms, unpack, weigh
from .rope import rotate


@triton.jit
def _turn_head(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    zero: tl.tensor,
    STYLE: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = target.dtype.element_ty
    dim = tl.arange(0, BLOCK)
    x = tl.load(source + dim, mask=dim < DIM, other=0.0).to(tl.float32)
    if ROTATED > 0:
        other = (dim + ROTATED // 2) % ROTATED
        partner = tl.load(source + other).to(tl.float32)
    if STYLE != "skip":
        factor = inverse_rms(x, eps, DIM)
        x = weigh(x * factor, weight, dim, DIM, STYLE, DTYPE)
        if ROTATED > 0:
            partner = weigh(partner * factor, weight, other, DIM, STYLE, DTYPE)
    if ROTATED > 0:
        turning = dim < ROTATED
        partner *= tl.where(dim < ROTATED // 2, -1.0, 1.0)
        turned = rotate(x, partner, tl.load(cos + dim, mask=turning), tl.load(sin + dim, mask=turning), zero, DTYPE)
        x = tl.where(turning, turned, x)
    tl.store(target + dim, x.to(DTYPE), mask=dim < DIM)


@triton.jit(do_not_specialize=["slots", "zero"])
def _rope_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    q_out: tl.tensor,
    row_stride: tl.tensor,
    q_head_stride: tl.tensor,
    slots: tl.tensor,
    zero: tl.tensor,
    q_weight: tl.tensor,
    q_eps: tl.tensor,
    Q_STYLE: tl.constexpr,
    k_weight: tl.tensor,
    k_eps: tl.tensor,
    K_STYLE: tl.constexpr,
    v_weight: tl.tensor,
    v_eps: tl.tensor,
    V_STYLE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    table = tl.load(positions + row) * ROTATED
    cos += table
    sin += table
    if head < HEADS:
        query, turned = q + row * row_stride + head * q_head_stride, q_out + (row * HEADS + head) * DIM
        _turn_head(query, turned, q_weight, q_eps, cos, sin, zero, Q_STYLE, DIM, ROTATED, BLOCK)
    elif k is not None:
        kv_head = (head - HEADS) % KV_HEADS
        source = row * row_stride + kv_head * DIM
        slot = ((row * KV_HEADS + kv_head) * slots + (tl.load(lengths + row) - 1) % slots) * DIM
        if head < HEADS + KV_HEADS:
            _turn_head(k + source, k_cache + slot, k_weight, k_eps, cos, sin, zero, K_STYLE, DIM, ROTATED, BLOCK)
        else:
            _turn_head(v + source, v_cache + slot, v_weight, v_eps, cos, sin, zero, V_STYLE, DIM, 0, BLOCK)


def rope_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    v_norm: Norm | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    lengths: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_out: Tensor,
) -> None:
    """q, k and v are slices of one projection, so they share their row stride."""
    rows, heads, dim = q.shape
    _, kv_heads, slots, _ = k_cache.shape
    _rope_cache[(rows, heads if k is None else heads + 2 * kv_heads)](
        *(q, k, v, cos, sin, positions, lengths, k_cache, v_cache, q_out, q.stride(0), q.stride(1), slots, 0),
        *(*unpack(q_norm), *unpack(k_norm), *unpack(v_norm)),
        *(heads, kv_heads, dim, cos.shape[1], 1 << (dim - 1).bit_length()),
        num_warps=1 if dim <= 128 else 2,
        enable_fp_fusion=False,
    )
