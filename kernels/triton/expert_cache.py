"""The cache of experts, run by the GPU alone: it reads pinned host memory itself, so a graph can hold the step."""

import triton
import triton.language as tl
from torch import Tensor

from ..profiles.gpu import describe
from ..reference import expert_cache as reference
from .launcher import early_launch, take_short_turn, take_turn

_USE, _FADING = tl.constexpr(reference.USE), tl.constexpr(reference.FADING)
_KEPT = tl.constexpr(reference.USE * reference.FADING + 1)  # above every count
_PAIRS = tl.constexpr(32)
_BYTES = tl.constexpr(8192)


@triton.jit(do_not_specialize=["pairs", "layer", "counts_uses"], do_not_specialize_on_alignment=["chosen"])
def _assign(
    chosen: tl.tensor,
    slots: tl.tensor,
    uses: tl.tensor,
    moves: tl.tensor,
    pairs: tl.tensor,
    layer: tl.tensor,
    counts_uses: tl.tensor,
    LAYERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_short_turn(EARLY)
    OWN: tl.constexpr = triton.next_power_of_2(EXPERTS)
    ALL: tl.constexpr = triton.next_power_of_2(LAYERS * EXPERTS)
    expert = tl.arange(0, OWN)
    own, inside = layer * EXPERTS + expert, expert < EXPERTS
    homes, used = tl.load(slots + own, mask=inside, other=0), tl.load(uses + own, mask=inside, other=0)
    wanted = tl.zeros((OWN,), tl.int32)
    for start in range(0, pairs, _PAIRS):
        pair = start + tl.arange(0, _PAIRS)
        picks = tl.load(chosen + pair, mask=pair < pairs, other=-1)
        wanted |= tl.max((picks[:, None] == expert[None, :]).to(tl.int32), axis=0)
    lacking = wanted & (homes < 0).to(tl.int32)
    count, turn, ever = tl.sum(lacking), tl.cumsum(lacking), tl.load(moves + EXPERTS + 1)
    tl.debug_barrier()  # several threads may hold one value, and all must have read it
    tl.store(uses + own, used + _USE * wanted - (used + _FADING - 1) // _FADING, mask=inside & (counts_uses != 0))
    tl.store(moves, count)
    if count > 0:
        every = tl.arange(0, ALL)
        others = (every < LAYERS * EXPERTS) & (every // EXPERTS != layer)
        held = tl.load(slots + every, mask=others, other=-1) >= 0
        ranks = tl.where(held, tl.load(uses + every, mask=others, other=0), _KEPT)
        for move in range(1, count + 1):
            evicted = tl.argmin(ranks, 0)
            ranks = tl.where(every == evicted, _KEPT, ranks)
            homes = tl.where((lacking > 0) & (turn == move), tl.load(slots + evicted), homes)
        tl.debug_barrier()
        tl.store(slots + every, -1, mask=held & (ranks == _KEPT))
        tl.store(slots + own, homes, mask=lacking > 0)
        tl.store(moves + turn, expert, mask=lacking > 0)
        tl.store(moves + EXPERTS + 1 + turn, homes, mask=lacking > 0)
        tl.store(moves + EXPERTS + 1, ever + count)


def assign_slots(chosen: Tensor, slots: Tensor, uses: Tensor, layer: int, moves: Tensor) -> None:
    numbers = chosen.numel(), layer, int(reference.counts_uses(chosen, slots.shape[1]))
    warps, early = 4 if slots.numel() <= 2048 else 8, early_launch(describe(chosen.device))
    _assign[(1,)](chosen, slots, uses, moves, *numbers, *slots.shape, num_warps=warps, **early)


@triton.jit
def _copy(host: tl.tensor, held: tl.tensor, expert: tl.tensor, slot: tl.tensor, WIDTH: tl.constexpr) -> None:
    for block in range(tl.program_id(0), tl.cdiv(WIDTH, _BYTES), tl.num_programs(0)):
        byte = block * _BYTES + tl.arange(0, _BYTES)
        tl.store(held + slot * WIDTH + byte, tl.load(host + expert * WIDTH + byte, byte < WIDTH), byte < WIDTH)


@triton.jit
def _fetch(
    moves: tl.tensor,
    host: tl.tuple,
    held: tl.tuple,
    WIDTH_0: tl.constexpr,
    WIDTH_1: tl.constexpr,
    WIDTH_2: tl.constexpr,
    WIDTH_3: tl.constexpr,
    LINE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    for move in range(1, tl.load(moves) + 1):
        expert, slot = tl.load(moves + move).to(tl.int64), tl.load(moves + LINE + move).to(tl.int64)
        _copy(host[0], held[0], expert, slot, WIDTH_0)
        _copy(host[1], held[1], expert, slot, WIDTH_1)
        _copy(host[2], held[2], expert, slot, WIDTH_2)
        _copy(host[3], held[3], expert, slot, WIDTH_3)


def fetch_experts(moves: Tensor, *parts: Tensor) -> None:
    """Not through a Launcher: on Windows the GPU has another address for host memory, which Triton's call looks up."""
    gpu, widths = describe(moves.device), (part.shape[1] for part in parts[:4])
    _fetch[(gpu.processors,)](moves, parts[:4], parts[4:], *widths, moves.shape[1], **early_launch(gpu))
