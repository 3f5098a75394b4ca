"""Hopper's consumers. Each is a warpgroup with 64 rows, which multiplies with wgmma and keeps its sums in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from .rings import Ring, await_tile, free_barrier, load, new_ring, tile
from .rows import (
    Block,
    Call,
    absorb,
    new_softmax,
    new_staging,
    normaliser,
    scaled,
    stage_queries,
    sync_warps,
    write_answers,
)


@gluon.constexpr_function
def result_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def operand_layout(width: int) -> gl.DotOperandLayout:
    """Of the left side of a product that is `width` wide."""
    return gl.DotOperandLayout(0, result_layout(width), 2)


@gluon.jit
def _start_scores(queries: gl.shared_memory_descriptor, keys: Ring, index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    unused = gl.full([S.rows, S.keys], 0.0, gl.float32, result_layout(S.keys))
    return warpgroup_mma(queries, tile(keys, index, S).permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _as_operand(weights: gl.tensor, call: Call, S: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(call.out.dtype.element_ty), operand_layout(S.dim), assert_trivial=True)


@gluon.jit
def _consume(
    call: Call,
    block: Block,
    staging: gl.shared_memory_descriptor,
    keys: Ring,
    values: Ring,
    WHO: gl.constexpr,
    S: gl.constexpr,
) -> None:
    stage_queries(call, block, staging, WHO, S)
    softmax = new_softmax(call, block, WHO, result_layout(S.keys), S)
    sums = gl.full([S.rows, S.dim], 0.0, gl.float32, result_layout(S.dim))

    await_tile(keys, 0, S)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(staging, keys, 0, S)])
    mbarrier.arrive(free_barrier(keys, 0, S))
    exact, shrink, softmax = absorb(scores, softmax, call, block, 0, S)
    weights = _as_operand(exact, call, S)

    for done in range(block.tiles - 1):
        await_tile(keys, done + 1, S)
        await_tile(values, done, S)
        next_scores = _start_scores(staging, keys, done + 1, S)
        started = warpgroup_mma(weights, tile(values, done, S), sums, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[next_scores])
        mbarrier.arrive(free_barrier(keys, done + 1, S))
        exact, shrink, softmax = absorb(scores, softmax, call, block, done + 1, S)
        # This passes at once. Without it the assembler moves the next wait above the softmax.
        await_tile(values, done, S)  # for speed
        ended, _ = warpgroup_mma_wait(0, deps=[started, weights])  # it reads `weights` from registers until it ends
        mbarrier.arrive(free_barrier(values, done, S))
        weights, sums = _as_operand(exact, call, S), scaled(ended, shrink)

    await_tile(values, block.tiles - 1, S)
    started = warpgroup_mma(weights, tile(values, block.tiles - 1, S), sums, is_async=True)
    sums, _ = warpgroup_mma_wait(0, deps=[started, weights])
    factor = normaliser(softmax, call, block, WHO, S)
    sync_warps()
    staging.store(scaled(sums, factor).to(call.out.dtype.element_ty))
    write_answers(staging, call, block, WHO, 0, S)


@gluon.jit
def run_roles(call: Call, block: Block, k: tma.tensor_descriptor, v: tma.tensor_descriptor, S: gl.constexpr) -> None:
    keys, values = new_ring(k, S.consumers, S), new_ring(v, S.consumers, S)
    gl.warp_specialize(
        [
            (_consume, (call, block, new_staging(k.dtype, S), keys, values, gl.constexpr(0), S)),
            (_consume, (call, block, new_staging(k.dtype, S), keys, values, gl.constexpr(1), S)),
            (load, (k, v, keys, values, block, S)),
        ],
        [4, 1],
        [240, 24],  # registers
    )
