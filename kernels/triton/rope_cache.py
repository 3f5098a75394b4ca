"""The tokens' way into attention: QK norm, RoPE and the write to the KV cache in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.norm import Norm
from .launcher import Launcher, take_short_turn
from .norm import inverse_rms, load_weight, unpack, weigh
from .rope import rotate
from .tiles import prefetch

_MOST_AT_ONCE = 1024  # values that a program turns


@triton.jit
def _turned(
    heads: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tuple,
    STYLE: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    DTYPE: tl.constexpr = heads.dtype.element_ty
    cos, sin, zero = angles
    dim = tl.arange(0, cos.shape[1])[None, :]
    x = tl.load(heads + dim, mask=live & (dim < DIM), other=0.0).to(tl.float32)
    if ROTATED > 0:
        other = (dim + ROTATED // 2) % ROTATED
        partner = tl.load(heads + other, mask=live, other=0.0).to(tl.float32)
    if STYLE != "skip":
        inverse = inverse_rms(x, eps, DIM)
        x = weigh(x * inverse, load_weight(weight, dim, DIM, STYLE), STYLE, DTYPE)
        if ROTATED > 0:
            partner = weigh(partner * inverse, load_weight(weight, other, DIM, STYLE), STYLE, DTYPE)
    if ROTATED > 0:
        partner *= tl.where(dim < ROTATED // 2, -1.0, 1.0)
        x = tl.where(dim < ROTATED, rotate(x, partner, cos, sin, zero, DTYPE), x)
    return x.to(DTYPE)


@Launcher
@triton.jit(
    do_not_specialize=["axis_stride", "slot_count", "zero"],
    do_not_specialize_on_alignment=["positions", "rows", "slots"],
)
def _rope_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    axes: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    q_out: tl.tensor,
    kv_out: tl.tensor,
    q_eps: tl.tensor,
    k_eps: tl.tensor,
    v_eps: tl.tensor,
    axis_stride: tl.tensor,
    slot_count: tl.tensor,
    zero: tl.tensor,
    Q_STYLE: tl.constexpr,
    K_STYLE: tl.constexpr,
    V_STYLE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    Q_PARTS: tl.constexpr = (HEADS + AT_ONCE - 1) // AT_ONCE
    KV_PARTS: tl.constexpr = (KV_HEADS + AT_ONCE - 1) // AT_ONCE
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim, member = tl.arange(0, BLOCK)[None, :], tl.arange(0, AT_ONCE)[:, None]
    axis = tl.load(axes + dim, mask=dim < ROTATED, other=0)
    if EARLY and q_weight is not None and k_weight is not None:  # noqa: SIM102
        if token == 0:
            prefetch(q_weight + tl.minimum(dim, DIM - 1))
            prefetch(k_weight + tl.minimum(dim, DIM - 1))
    take_short_turn(EARLY)
    table = tl.load(positions + token + axis * axis_stride) * ROTATED + dim
    angles = tl.load(cos + table, mask=dim < ROTATED), tl.load(sin + table, mask=dim < ROTATED), zero
    if part < Q_PARTS:
        head = part * AT_ONCE + member
        queries = q + token * TOKEN_STRIDE + head * Q_HEAD_STRIDE
        turned = _turned(queries, head < HEADS, q_weight, q_eps, angles, Q_STYLE, DIM, ROTATED)
        tl.store(q_out + (token * HEADS + head) * DIM + dim, turned, mask=(head < HEADS) & (dim < DIM))
    elif k is not None:
        is_value = (part - Q_PARTS) // KV_PARTS
        kv_head = (part - Q_PARTS) % KV_PARTS * AT_ONCE + member
        live, source = kv_head < KV_HEADS, token * TOKEN_STRIDE + kv_head * DIM
        place = ((tl.load(rows + token) * KV_HEADS + kv_head).to(tl.int64) * slot_count + tl.load(slots + token)) * DIM
        if is_value == 0:
            result = _turned(k + source, live, k_weight, k_eps, angles, K_STYLE, DIM, ROTATED)
            tl.store(k_cache + place + dim, result, mask=live & (dim < DIM))
        else:
            result = _turned(v + source, live, v_weight, v_eps, angles, V_STYLE, DIM, 0)
            tl.store(v_cache + place + dim, result, mask=live & (dim < DIM))
        if kv_out is not None:
            tl.store(kv_out + ((token * 2 + is_value) * KV_HEADS + kv_head) * DIM + dim, result, live & (dim < DIM))


def rope_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    v_norm: Norm | None,
    cos: Tensor,
    sin: Tensor,
    axes: Tensor,
    positions: Tensor,
    rows: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_out: Tensor,
    kv_out: Tensor | None,
) -> None:
    """q, k and v are slices of one projection, so they share their token stride. That of `positions` is 1."""
    tokens, heads, dim = q.shape
    _, kv_heads, slot_count, _ = k_cache.shape
    block = 1 << (dim - 1).bit_length()
    at_once = max(1, _MOST_AT_ONCE // block)
    weights, epsilons, styles = zip(*map(unpack, (q_norm, k_norm, v_norm)), strict=True)
    _rope_cache.early(
        (tokens, -(-heads // at_once) + (0 if k is None else 2 * -(-kv_heads // at_once)), 1),
        (q, k, v, *weights, cos, sin, axes, positions, rows, slots, k_cache, v_cache, q_out, kv_out),
        (*epsilons, positions.stride(1), slot_count, 0),
        (*styles, *q.stride()[:2], heads, kv_heads, dim, cos.shape[1], block, at_once),
        num_warps=4,
        enable_fp_fusion=False,
    )
