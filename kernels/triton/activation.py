"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.activation import Activation
from .launcher import Launcher, take_short_turn

_BLOCK = 1024


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        opened = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
        opened = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        opened = tl.sigmoid(x)
    return opened


@triton.jit
def gate_pairs(both: tl.tensor, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The last axis holds a gate and its up projection. They are rounded where separate modules would round."""
    gate, up = tl.split(both.to(DTYPE).to(tl.float32))
    return activate(gate, ACTIVATION).to(DTYPE).to(tl.float32) * up


@triton.jit
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_short_turn(EARLY)
    DTYPE: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    opened = activate(tl.load(gate + row * GATE_STRIDE + column, mask=inside, other=0.0).to(tl.float32), ACTIVATION)
    passed = tl.load(up + row * UP_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * OUT_STRIDE + column, (opened.to(DTYPE).to(tl.float32) * passed).to(DTYPE), mask=inside)


_launch = Launcher(_gated)


def gated(gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
    tokens, width = out.shape
    strides = gate.stride(0), up.stride(0), out.stride(0)
    _launch.early((tokens, -(-width // _BLOCK), 1), (gate, up, out), (), (*strides, width, activation, _BLOCK))
