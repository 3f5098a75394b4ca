"""Several tokens times a matrix, or times their chosen experts, unpacking on the way to the tensor cores."""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import GemmTile, gemm_splits, gemm_tiles, partial_sums
from .gemv import place_in_stack, stored_values
from .launcher import early_launch, take_turn
from .tiles import in_tile_order, prefetch, tile_columns, weight_tile

_compiled: set[Hashable] = set()


@triton.jit
def _sum_of_splits(total: tl.tensor, live: tl.tensor, partials: tl.tensor, arrivals: tl.tensor) -> tl.tensor:
    """The last split to arrive adds them all, in their own order, so the result repeats. The others keep no token."""
    ROWS: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    tile, splits = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
    places = partials + tile * splits * total.numel + tl.arange(0, TOKENS)[None, :] * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(places + tl.program_id(2) * total.numel, total, mask=live[None, :])
    tl.debug_barrier()
    last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    if last:
        tl.store(arrivals + tile, 0)
        total = tl.zeros_like(total)
        AT_ONCE: tl.constexpr = 4 if total.numel <= 1024 else 1  # loads that overlap, as far as registers allow
        for first in range(0, splits, AT_ONCE):
            for next in tl.static_range(AT_ONCE):
                wanted = live[None, :] & (first + next < splits)
                total += tl.load(places + (first + next) * total.numel, mask=wanted, other=0.0, cache_modifier=".cg")
    return total, live & last


@triton.jit(
    do_not_specialize=["tokens", "pairs_per_x", "row_bytes"],
    do_not_specialize_on_alignment=["scales", "bias", "slots", "chosen"],
)
def _gemm(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    ranked: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out_stride: tl.tensor,
    pairs_per_x: tl.tensor,
    row_bytes: tl.tensor,
    LAYOUT: tl.constexpr,
    PAIRED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    LINES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(output, rows - 1).to(tl.int64)
    share = tl.cdiv(tl.cdiv(columns, BLOCK), tl.num_programs(2))
    if EARLY and LINES > 0 and chosen is None:
        line = (
            tl.program_id(2) * share * (BLOCK * (LAYOUT.low if LAYOUT.low > 0 else 8) // 8) + tl.arange(0, LINES) * 128
        )
        prefetch(values + row[:, None] * row_bytes + tl.minimum(line, row_bytes - 1)[None, :])
    take_turn(EARLY)
    target = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    source, live = target, target < tokens
    if chosen is not None:
        # The pairs of this block all chose one expert.
        leader = tl.load(ranked + tl.program_id(1) * TOKENS)
        if leader < 0:
            return
        target = tl.load(ranked + target)
        source, live = target // pairs_per_x, target >= 0
        row += place_in_stack(tl.load(chosen + leader), slots) * rows
    inputs = x + source.to(tl.int64)[None, :] * columns
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for block in range(tl.program_id(2) * share, tl.minimum((tl.program_id(2) + 1) * share, tl.cdiv(columns, BLOCK))):
        # AMD's compiler would load the columns one by one if they were asked for in the tile's order.
        column = block * BLOCK + (tile_columns(LAYOUT, BLOCK) if PAIRED else tl.arange(0, BLOCK))[:, None]
        some = tl.load(inputs + column, mask=live[None, :] & (column < columns), other=0.0)
        some = some if PAIRED else in_tile_order(some, LAYOUT)
        weights = weight_tile(values, scales, row, block * BLOCK, columns, LAYOUT, BLOCK, some.dtype, PAIRED)
        total = tl.dot(weights, some, total, input_precision="ieee")
    if chosen is None:  # noqa: SIM102
        if tl.num_programs(2) > 1:
            total, live = _sum_of_splits(total, live, partials, arrivals)
    if LAYOUT.scales == "row":
        total *= tl.load(scales + row)[:, None]
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[:, None]
    places = out + target[None, :].to(tl.int64) * out_stride + output[:, None]
    tl.store(places, total.to(out.dtype.element_ty), mask=live[None, :] & (output[:, None] < rows))


def gemm(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    gpu = describe(x.device)
    few, many = gemm_tiles(matrix, x.element_size(), gpu)
    tile = few if len(x) <= few.tokens else many
    blocks = -(-len(x) // tile.tokens)
    partials = matrix.workspace.take("partial sums", partial_sums(gpu), torch.float32, x.device)
    arrivals = matrix.workspace.take("arrivals", partial_sums(gpu) // 256, torch.int32, x.device)
    _launch(x, matrix, (None, None, partials, arrivals), out, tile, blocks, gemm_splits(matrix, tile, blocks, gpu))


def grouped_gemm(x: Tensor, stack: Matrix, chosen: Tensor, ranked: Tensor, block: int, out: Tensor) -> None:
    """`out` has a row for each entry of `chosen`; runs of those share a row of `x`. `ranked` has them in blocks."""
    (tile,) = (tile for tile in gemm_tiles(stack, x.element_size(), describe(x.device)) if tile.tokens == block)
    _launch(x, stack, (chosen, ranked, None, None), out, tile, len(ranked) // block, 1)


def _launch(
    x: Tensor, matrix: Matrix, aids: tuple[Tensor | None, ...], out: Tensor, tile: GemmTile, blocks: int, splits: int
) -> None:
    gpu = describe(x.device)
    pointers = x, stored_values(matrix, gpu), matrix.scales, matrix.bias, matrix.slots, *aids, out
    numbers = len(x), matrix.rows, matrix.columns, out.stride(0), len(out) // len(x), matrix.values.stride(-2)
    paired = gpu.sm >= 80 and x.element_size() == 2

    def run(tile: GemmTile, grid: tuple[int, int, int]) -> None:
        options = {"num_warps": tile.warps, "num_stages": tile.stages, **early_launch(gpu)}
        _gemm[grid](
            *pointers, *numbers, matrix.layout, paired, tile.tokens, tile.rows, tile.block, tile.lines, **options
        )

    run(tile, (-(-matrix.rows // tile.rows), blocks, splits))
    # An empty grid compiles the other tile now, so that no later number of tokens waits for it.
    variant = gpu, x.dtype, matrix.variant, out.stride(0), aids[0] is None
    if variant not in _compiled:
        _compiled.add(variant)
        for other in gemm_tiles(matrix, x.element_size(), gpu):
            if other != tile:
                run(other, (0, 1, 1))
