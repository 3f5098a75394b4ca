"""A mixture of experts that reads only the chosen ones. No atomics, so results repeat exactly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import gemm_tiles
from ..reference.activation import Activation
from ..reference.experts import sorted_room
from .activation import gated
from .gemm import grouped_gemm
from .gemv import gemv
from .launcher import early_launch, take_short_turn

_MIX_BLOCK = 256
_SORT_BLOCK = 2048


@triton.jit
def _route(
    logits: tl.tensor,
    expert_scale: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_short_turn(EARLY)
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
    block, early = triton.next_power_of_2(count), early_launch(describe(logits.device))
    _route[(tokens,)](logits, expert_scale, chosen, weights, count, chosen.shape[1], block, num_warps=1, **early)


@triton.jit(do_not_specialize=["pairs", "block"])
def _sort(
    chosen: tl.tensor, ranked: tl.tensor, pairs: tl.tensor, block: tl.tensor, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    """Each program lists one expert's pairs in order, and pads them with -1 up to where the next expert's begin.

    An expert begins at block `earlier // block + expert`, which leaves room for every earlier expert's last block.
    """
    take_short_turn(EARLY)
    expert, index = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        lower += (tl.load(chosen + start + index, mask=start + index < pairs, other=expert) < expert).to(tl.int32)
    earlier = tl.sum(lower)
    begin = (earlier // block + expert) * block
    place = begin
    for start in range(0, pairs, BLOCK):
        mine = (tl.load(chosen + start + index, mask=start + index < pairs, other=-1) == expert).to(tl.int32)
        tl.store(ranked + place + tl.cumsum(mine, 0) - 1, start + index, mask=mine > 0)
        place += tl.sum(mine)
    end = ((earlier + place - begin) // block + expert + 1) * block
    tl.store(ranked + place + index, -1, mask=place + index < end)


@triton.jit
def _mix(
    outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_short_turn(EARLY)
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
    gpu, pairs, count = describe(x.device), chosen.numel(), gate_up.experts
    places, widths = sorted_room(pairs, count) * 4 // x.element_size(), (down.rows, down.columns, gate_up.rows)
    ranked, *parts = scratch[: places + pairs * sum(widths)].split([places, *(pairs * width for width in widths)])
    outputs, hidden, wide = (part.view(pairs, -1) for part in parts)
    if pairs <= count // 2 or len(x) == 1:  # few tokens share an expert
        gemv(x, gate_up, activation, chosen, hidden)
        gemv(hidden, down, None, chosen, outputs)
    else:
        few, many = (tile.tokens for tile in gemm_tiles(gate_up, x.element_size(), gpu))
        block = few if pairs <= few * count else many
        ranked = ranked.view(torch.int32)[: (pairs // block + count) * block]
        _sort[(count,)](chosen, ranked, pairs, block, _SORT_BLOCK, **early_launch(gpu))
        grouped_gemm(x, gate_up, chosen, ranked, block, wide)
        gate, up = wide.chunk(2, dim=1)
        gated(gate, up, activation, hidden)
        grouped_gemm(hidden, down, chosen, ranked, block, outputs)
    grid = len(x), -(-down.rows // _MIX_BLOCK)
    _mix[grid](outputs, weights, out, down.rows, chosen.shape[1], _MIX_BLOCK, **early_launch(gpu))
