"""A mixture of experts that reads only the chosen ones. No atomics, so results repeat exactly."""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..reference.activation import Activation
from .activation import gated
from .gemm import gemm
from .gemv import gemv

_MIX_BLOCK = 256


@triton.jit
def _route(
    logits: tl.tensor,
    expert_scale: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    left = expert < EXPERTS
    scores = tl.load(logits + token * EXPERTS + expert, mask=left, other=-float("inf")).to(tl.float32)
    # NaN ranks first, as in torch's sort, and makes the weights NaN.
    ranked = tl.where(scores == scores, scores, float("inf"))
    shares = tl.exp(scores - tl.max(ranked))
    slot = tl.full((BLOCK,), -1, tl.int32)
    for rank in range(TOP_K):
        best = tl.max(tl.where(left, ranked, -float("inf")))
        taken = expert == tl.min(tl.where(left & (ranked == best), expert, BLOCK))
        slot = tl.where(taken, rank, slot)
        left &= ~taken
    shares /= tl.sum(tl.where(slot >= 0, shares, 0.0))
    if expert_scale is not None:
        shares *= tl.load(expert_scale + expert, mask=expert < EXPERTS, other=0.0).to(tl.float32)
    tl.store(chosen + token * TOP_K + slot, expert, mask=slot >= 0)
    tl.store(weights + token * TOP_K + slot, shares, mask=slot >= 0)


def route(logits: Tensor, expert_scale: Tensor | None, chosen: Tensor, weights: Tensor) -> None:
    tokens, count = logits.shape
    block = triton.next_power_of_2(count)
    _route[(tokens,)](logits, expert_scale, chosen, weights, count, chosen.shape[1], block, num_warps=1)


@triton.jit
def _mix(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        output = tl.load(outputs + pair * width + column, mask=column < width, other=0.0)
        total += output.to(tl.float32) * tl.load(weights + pair)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask=column < width)


def experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    chosen: Tensor,
    weights: Tensor,
    activation: Activation,
    scratch: Tensor,
    out: Tensor,
) -> None:
    pairs, widths = chosen.numel(), (down.rows, down.columns, gate_up.rows)
    parts = scratch.flatten()[: pairs * sum(widths)].split([pairs * width for width in widths])
    outputs, hidden, wide = (part.view(pairs, -1) for part in parts)
    if pairs <= len(gate_up.values) // 2 or len(x) == 1:  # few tokens share an expert
        gemv(x, gate_up, activation, chosen, hidden)
        gemv(hidden, down, None, chosen, outputs)
    else:
        gemm(x, gate_up, chosen, wide)
        gate, up = wide.chunk(2, dim=1)
        gated(gate, up, activation, hidden)
        gemm(hidden, down, chosen, outputs)
    _mix[(len(x), -(-down.rows // _MIX_BLOCK))](outputs, weights, out, down.rows, chosen.shape[1], _MIX_BLOCK)
