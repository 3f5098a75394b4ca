"""The roles for sm_100. One warp issues the tcgen05 products, and a warpgroup does the softmax, a thread to a row.

Scores, weights and sums lie in tensor memory. The scores have two buffers, so the next tile's are multiplied while
this tile's go through the softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import (
    TensorMemoryLayout,
    allocate_tensor_memory,
    mbarrier,
    tcgen05_mma,
    tensor_memory_descriptor,
    tma,
)

from .rings import Ring, await_tile, free_barrier, load, new_barriers, new_ring, tile
from .rows import Block, Call, absorb, new_softmax, new_staging, normaliser, scaled, stage_queries, write_answers

_SLICE = gl.constexpr(32)  # columns of the sums that are in registers at a time


class Exchange(NamedTuple):
    """What the softmax and the issuer hand each other, each with the barrier that says it is there."""

    queries: gl.shared_memory_descriptor
    has_queries: gl.shared_memory_descriptor
    scores: tensor_memory_descriptor
    has_scores: gl.shared_memory_descriptor
    weights: tensor_memory_descriptor
    has_weights: gl.shared_memory_descriptor
    sums: tensor_memory_descriptor
    has_sums: gl.shared_memory_descriptor


@gluon.constexpr_function
def _thread_to_a_row(width: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, width], [32, 1], [4, 1], [0, 1])


@gluon.jit
def _start_scores(exchange: Exchange, keys: Ring, index: gl.tensor, S: gl.constexpr) -> None:
    """Its buffer is free: the weights of tile `index` - 2 have been awaited, so their scores were read."""
    await_tile(keys, index, S)
    signals = [free_barrier(keys, index, S), exchange.has_scores.index(index % 2)]
    transposed = tile(keys, index, S).permute([1, 0])
    tcgen05_mma(exchange.queries, transposed, exchange.scores.index(index % 2), use_acc=False, mbarriers=signals)


@gluon.jit
def _issue(exchange: Exchange, keys: Ring, values: Ring, block: Block, S: gl.constexpr) -> None:
    mbarrier.wait(exchange.has_queries, 0)
    _start_scores(exchange, keys, 0, S)
    for index in range(block.tiles):
        if index + 1 < block.tiles:
            _start_scores(exchange, keys, index + 1, S)
        await_tile(values, index, S)
        mbarrier.wait(exchange.has_weights, index & 1)
        signals = [free_barrier(values, index, S), exchange.has_sums]
        tcgen05_mma(exchange.weights, tile(values, index, S), exchange.sums, use_acc=index > 0, mbarriers=signals)


@gluon.jit
def _soften(exchange: Exchange, call: Call, block: Block, S: gl.constexpr) -> None:
    DTYPE: gl.constexpr = call.out.dtype.element_ty
    DIM: gl.constexpr = S.dim
    stage_queries(call, block, exchange.queries, 0, S)
    mbarrier.arrive(exchange.has_queries)
    softmax = new_softmax(call, block, 0, _thread_to_a_row(S.keys), S)
    for index in range(block.tiles):
        mbarrier.wait(exchange.has_scores.index(index % 2), index // 2 & 1)
        scores = exchange.scores.index(index % 2).load(_thread_to_a_row(S.keys))
        exact, shrink, softmax = absorb(scores, softmax, call, block, index, S)
        weights = exact.to(DTYPE)
        if index > 0:
            # Until it ends, the last tile's product reads the weights and writes the sums.
            mbarrier.wait(exchange.has_sums, (index - 1) & 1)
            for first in gl.static_range(0, DIM, _SLICE):
                some = exchange.sums.slice(first, _SLICE)
                some.store(scaled(some.load(_thread_to_a_row(_SLICE)), shrink))
        exchange.weights.store(weights)
        mbarrier.arrive(exchange.has_weights)

    factor, staged = normaliser(softmax, call, block, 0, S), exchange.queries
    mbarrier.wait(exchange.has_sums, (block.tiles - 1) & 1)
    for first in gl.static_range(0, DIM, _SLICE):
        sums = exchange.sums.slice(first, _SLICE).load(_thread_to_a_row(_SLICE))
        staged.slice(first, _SLICE, dim=1).store(scaled(sums, factor).to(DTYPE))
    write_answers(staged, call, block, 0, 0, S)


@gluon.jit
def run_roles(call: Call, block: Block, k: tma.tensor_descriptor, v: tma.tensor_descriptor, S: gl.constexpr) -> None:
    BY_KEYS: gl.constexpr = TensorMemoryLayout([S.rows, S.keys], col_stride=1)
    exchange = Exchange(
        new_staging(k.dtype, S),
        new_barriers(1, 1).index(0),
        allocate_tensor_memory(gl.float32, [2, S.rows, S.keys], BY_KEYS),
        new_barriers(2, 1),
        allocate_tensor_memory(call.out.dtype.element_ty, [S.rows, S.keys], BY_KEYS),
        new_barriers(1, 1).index(0),
        allocate_tensor_memory(gl.float32, [S.rows, S.dim], TensorMemoryLayout([S.rows, S.dim], col_stride=1)),
        new_barriers(1, 1).index(0),
    )
    keys, values = new_ring(k, 1, S), new_ring(v, 1, S)
    gl.warp_specialize(
        [
            (_soften, (exchange, call, block, S)),
            (_issue, (exchange, keys, values, block, S)),
            (load, (k, v, keys, values, block, S)),
        ],
        [1, 1],
        [168, 168],  # registers. Two warpgroups leave plenty, and with few the assembler spills
    )
