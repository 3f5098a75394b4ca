"""One token through a gated delta-rule layer (Qwen3.5)."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.norm import Norm
from .activation import activate
from .norm import inverse_rms, load_weight, unpack, weigh

_CHANNEL_BLOCK = 128


@triton.jit(do_not_specialize_on_alignment=["live"])
def _conv_step(
    x: tl.tensor,
    weight: tl.tensor,
    recent: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    taps = recent + (row * CHANNELS + channel) * TAPS
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        if tap < TAPS - 1:
            value = tl.load(taps + tap + 1, mask=inside, other=0.0)
        else:
            value = tl.load(x + row * x_stride + channel, mask=inside, other=0.0)
        total += value.to(tl.float32) * tl.load(weight + channel * TAPS + tap, mask=inside, other=0.0).to(tl.float32)
        tl.debug_barrier()  # the slot was read one turn ago, perhaps by another thread
        tl.store(taps + tap, value, mask=inside & (tl.load(live + row) > 0))
    tl.store(out + row * CHANNELS + channel, activate(total.to(DTYPE).to(tl.float32), "silu").to(DTYPE), mask=inside)


def conv_step(x: Tensor, weight: Tensor, recent: Tensor, live: Tensor, out: Tensor) -> None:
    rows, channels, taps = recent.shape
    _conv_step[(rows, -(-channels // _CHANNEL_BLOCK))](
        x, weight, recent, live, out, x.stride(0), channels, taps, _CHANNEL_BLOCK, num_warps=2
    )


@triton.jit
def _unit_length(pointer: tl.tensor) -> tl.tensor:
    x = tl.load(pointer).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def log_decay(rate: tl.tensor, decay_log: tl.tensor, decay_bias: tl.tensor) -> tl.tensor:
    """From a token's rate, and pointers to its head's two weights."""
    rate = rate.to(tl.float32) + tl.load(decay_bias).to(tl.float32)
    return -tl.exp(tl.load(decay_log).to(tl.float32)) * (tl.maximum(rate, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(rate))))


@triton.jit(do_not_specialize_on_alignment=["live"])
def _delta_step(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    decay_log: tl.tensor,
    decay_bias: tl.tensor,
    recurrent: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    gates_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    STYLE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key, value = tl.arange(0, KEY_DIM), tl.arange(0, VALUE_DIM)
    qkv += row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    gates += row * gates_stride
    rates += row * 2 * HEADS + head
    key_head = head // (HEADS // KEY_HEADS)
    q = _unit_length(qkv + key_head * KEY_DIM + key) * QUERY_SCALE
    k = _unit_length(qkv + (KEY_HEADS + key_head) * KEY_DIM + key)
    v = tl.load(qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value).to(tl.float32)
    gate = tl.load(gates + head * VALUE_DIM + value).to(tl.float32)
    strength = tl.sigmoid(tl.load(rates).to(tl.float32)).to(DTYPE).to(tl.float32)

    place = recurrent + ((row * HEADS + head) * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    share = tl.load(live + row).to(tl.float32)
    state = tl.load(place) * tl.exp(share * log_decay(tl.load(rates + HEADS), decay_log + head, decay_bias + head))
    state += k[:, None] * ((v - tl.sum(state * k[:, None], axis=0)) * (share * strength))[None, :]
    tl.store(place, state)
    recalled = tl.sum(state * q[:, None], axis=0).to(DTYPE).to(tl.float32)
    factor = load_weight(weight, value, VALUE_DIM, STYLE)
    normed = weigh(recalled * inverse_rms(recalled, eps, VALUE_DIM), factor, STYLE, DTYPE)
    tl.store(out + (row * HEADS + head) * VALUE_DIM + value, (normed * activate(gate, "silu")).to(DTYPE))


def delta_step(
    qkv: Tensor,
    gate: Tensor,
    rates: Tensor,
    decay_log: Tensor,
    decay_bias: Tensor,
    norm: Norm,
    recurrent: Tensor,
    live: Tensor,
    out: Tensor,
) -> None:
    rows, heads, key_dim, value_dim = recurrent.shape
    key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
    pointers = qkv, gate, rates, decay_log, decay_bias, recurrent, live, out
    sizes = key_heads, heads, key_dim, value_dim, key_dim**-0.5
    _delta_step[(rows, heads)](*pointers, gate.stride(0), *unpack(norm), *sizes, num_warps=8)
