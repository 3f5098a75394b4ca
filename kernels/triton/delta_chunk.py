"""A run of one sequence's tokens through a gated delta-rule layer, a block at a time on the matrix units."""

import triton
import triton.language as tl
from torch import Tensor

from ..profiles.gpu import describe
from ..reference.norm import Norm
from .activation import activate
from .delta import log_decay
from .launcher import Launcher
from .norm import inverse_rms, load_weight, unpack, weigh

_CONV_TOKENS, _CONV_CHANNELS = 16, 128


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _conv_chunk(
    x: tl.tensor,
    weight: tl.tensor,
    recent: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (channel < CHANNELS)
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        value = _input_at(x, recent, token + (tap + 1 - TAPS), channel, inside, X_STRIDE, TAPS).to(tl.float32)
        total += value * tl.load(weight + channel * TAPS + tap, mask=channel < CHANNELS, other=0.0).to(tl.float32)
    tl.store(out + token * CHANNELS + channel, activate(total.to(DTYPE).to(tl.float32), "silu").to(DTYPE), mask=inside)
    if tl.program_id(0) == 0:  # the only one that reads `recent`
        kept = (token < TAPS) & (channel < CHANNELS)
        last = _input_at(x, recent, tokens - TAPS + token, channel, kept, X_STRIDE, TAPS)
        tl.debug_barrier()
        tl.store(recent + channel * TAPS + token, last, mask=kept)


@triton.jit
def _input_at(
    x: tl.tensor,
    recent: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    X_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    earlier = tl.load(recent + channel * TAPS + TAPS + token, mask=wanted & (token < 0), other=0.0)
    return tl.where(token < 0, earlier, tl.load(x + token * X_STRIDE + channel, mask=wanted & (token >= 0), other=0.0))


def conv_chunk(x: Tensor, weight: Tensor, recent: Tensor, out: Tensor) -> None:
    channels, taps = recent.shape
    grid = -(-len(x) // _CONV_TOKENS), -(-channels // _CONV_CHANNELS), 1
    _conv_chunk(grid, (x, weight, recent, out), (len(x),), (x.stride(0), channels, taps, _CONV_TOKENS, _CONV_CHANNELS))


@triton.jit
def _unit_rows(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask=live[:, None], other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + 1e-6)


@triton.jit
def _inverse(overlap: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus the strict lower triangle of `overlap`, by joining diagonal blocks in pairs.

    Summing its powers takes as many products, but overflows where keys repeat, as they do in a plain background.
    """
    i, j = tl.arange(0, overlap.shape[0])[:, None], tl.arange(0, overlap.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -overlap, 0.0))
    for level in tl.static_range(1, LEVELS):
        joining = tl.where((i > j) & ((i ^ j) >> level == 1), overlap, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@Launcher
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rates"])
def _delta_chunk(
    qkv: tl.tensor,
    rates: tl.tensor,
    decay_log: tl.tensor,
    decay_bias: tl.tensor,
    recurrent: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    VALUES: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    BLOCK: tl.constexpr = 1 << LEVELS
    head = tl.program_id(1)
    key, value, member = tl.arange(0, KEY_DIM), tl.program_id(0) * VALUES + tl.arange(0, VALUES), tl.arange(0, BLOCK)
    place = recurrent + (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    state = tl.load(place)
    for start in range(0, tokens, BLOCK):
        token = start + member
        live = token < tokens
        row = qkv + token[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        queries = row + head // (HEADS // KEY_HEADS) * KEY_DIM + key[None, :]
        q, k = _unit_rows(queries, live).to(DTYPE), _unit_rows(queries + KEY_HEADS * KEY_DIM, live).to(DTYPE)
        v = tl.load(row + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value[None, :], mask=live[:, None], other=0.0)
        own = rates + token * (2 * HEADS) + head
        strength = tl.sigmoid(tl.load(own, mask=live, other=0.0).to(tl.float32)).to(DTYPE).to(tl.float32)[:, None]
        decay = tl.where(live, log_decay(tl.load(own + HEADS, live, 0.0), decay_log + head, decay_bias + head), 0.0)
        elapsed, whole = tl.cumsum(decay), tl.sum(decay)
        between = tl.exp(tl.minimum(elapsed[:, None] - elapsed[None, :], 0.0))
        between, kept = tl.where(member[:, None] >= member[None, :], between, 0.0), tl.exp(elapsed)[:, None]

        inverse = _inverse(tl.dot(k, k.T, input_precision=PRECISION) * between * strength, LEVELS, PRECISION)
        rounded = state.to(DTYPE)  # for the wide products only: what is carried on stays in fp32
        wanted = (v.to(tl.float32) - tl.dot(k, rounded, input_precision=PRECISION) * kept) * strength
        corrections = tl.dot(inverse, wanted, input_precision=PRECISION)
        recalled = tl.dot(q, rounded, input_precision=PRECISION) * kept
        scores = tl.dot(q, k.T, input_precision=PRECISION) * between
        recalled = tl.dot(scores, corrections, recalled, input_precision=PRECISION) * QUERY_SCALE
        tl.store(out + (token[:, None] * HEADS + head) * VALUE_DIM + value[None, :], recalled, mask=live[:, None])
        lasting = (corrections * tl.exp(whole - elapsed)[:, None]).to(DTYPE)
        state = tl.dot(k.T, lasting, state * tl.exp(whole), input_precision=PRECISION)
    tl.store(place, state)


@Launcher
@triton.jit
def _gated_norm(
    heads: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    STYLE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = heads.dtype.element_ty
    token, head = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    dim = tl.arange(0, DIM)[None, :]
    place = heads + (token * HEADS + head) * DIM + dim
    x = tl.load(place, mask=head < HEADS, other=0.0).to(tl.float32)
    gate = tl.load(gates + token * GATE_STRIDE + head * DIM + dim, mask=head < HEADS, other=0.0).to(tl.float32)
    normed = weigh(x * inverse_rms(x, eps, DIM), load_weight(weight, dim, DIM, STYLE), STYLE, DTYPE)
    tl.store(place, (normed * activate(gate, "silu")).to(DTYPE), mask=head < HEADS)


def delta_chunk(
    qkv: Tensor,
    gate: Tensor,
    rates: Tensor,
    decay_log: Tensor,
    decay_bias: Tensor,
    norm: Norm,
    recurrent: Tensor,
    out: Tensor,
) -> None:
    heads, key_dim, value_dim = recurrent.shape
    key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
    # A block has 2**levels tokens, and a program carries `values` columns of a head's state. Without TF32 units the
    # fp32 products are unrolled, so they are kept small.
    tf32 = out.element_size() == 2 and describe(out.device).sm >= 80
    levels, values, precision = (5, min(32, value_dim), "tf32") if tf32 else (4, 16, "ieee")
    _delta_chunk(
        (value_dim // values, heads, 1),
        (qkv, rates, decay_log, decay_bias, recurrent, out),
        (len(qkv),),
        (key_heads, heads, key_dim, value_dim, key_dim**-0.5, values, levels, precision),
        num_warps=4,
        num_stages=1,
    )
    weight, eps, style = unpack(norm)
    constants = style, gate.stride(0), heads, value_dim, 8
    _gated_norm((len(qkv), -(-heads // 8), 1), (out, gate, weight), (eps,), constants)
