"""Hopper's kernel for vision encoders' heads of 72 and 80, in bf16. It keeps no running maximum.

With such short heads the softmax takes as long as the products. bf16 has the range of float32, so a row's weights are
as precise against any reference as against its largest score, until they overflow or vanish. The reference comes from
the first tile. A row whose total leaves the safe range gets NaN, for the generic kernel to compute again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from ...triton.launcher import Launcher
from ...triton.softmax import LOG2_E
from .hopper import operand_layout, result_layout
from .rings import Ring, await_tile, free_barrier, new_barriers
from .rows import (
    NOT_SPECIALISED,
    Block,
    Call,
    find_block,
    hidden,
    load_queries,
    rows_of,
    scaled,
    spans_of,
    sync_warps,
    write_answers,
)

MAIN, TAIL = gl.constexpr(64), gl.constexpr(16)  # the two parts of a head
# In base 2. Later scores may lie 140 above the first tile's largest, or 50 below.
_HEADROOM, _LEAST_TOTAL, _MOST_TOTAL = gl.constexpr(40.0), gl.constexpr(2.0**-90), gl.constexpr(2.0**100)


@gluon.jit
def _part(ring: Ring, PART: gl.constexpr, index: gl.tensor, S: gl.constexpr) -> gl.shared_memory_descriptor:
    """A slot holds the main part and the tail of K, and then of V, behind one pair of barriers."""
    return ring.slots[PART].index(index % S.stages).reshape([S.keys, TAIL if PART % 2 else MAIN])


@gluon.jit
def _load(sources: gl.tuple, ring: Ring, block: Block, S: gl.constexpr) -> None:
    for index in range(block.tiles):
        slot = index % S.stages
        mbarrier.wait(ring.free.index(slot), (index // S.stages & 1) ^ 1)
        mbarrier.expect(ring.full.index(slot), 4 * S.keys * (MAIN + TAIL))
        for part in gl.static_range(4):
            corner = [block.batch, block.kv_head, block.begin + index * S.keys, part % 2 * MAIN]
            tma.async_copy_global_to_shared(sources[part], corner, ring.full.index(slot), ring.slots[part].index(slot))


@gluon.jit
def _stage(
    call: Call, block: Block, WHO: gl.constexpr, FIRST: gl.constexpr, WIDTH: gl.constexpr, S: gl.constexpr
) -> gl.shared_memory_descriptor:
    """It holds a part of the consumer's Q, and in the end of its answers."""
    staging = gl.allocate_shared_memory(gl.bfloat16, [S.rows, WIDTH], gl.NVMMASharedLayout(2 * WIDTH, 16))
    staging.store(load_queries(call, block, WHO, FIRST, WIDTH, S))
    return staging


@gluon.jit
def _scores(queries: gl.tuple, ring: Ring, index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    await_tile(ring, index, S)
    unused = gl.full([S.rows, S.keys], 0.0, gl.float32, result_layout(S.keys))
    main = warpgroup_mma(queries[0], _part(ring, 0, index, S).permute([1, 0]), unused, use_acc=False, is_async=True)
    both = warpgroup_mma(queries[1], _part(ring, 1, index, S).permute([1, 0]), main, is_async=True)
    return warpgroup_mma_wait(0, deps=[both])


@gluon.jit
def _consume(call: Call, block: Block, ring: Ring, WHO: gl.constexpr, S: gl.constexpr) -> None:
    """It overlaps nothing itself: of four consumers, one is nearly always ready to multiply."""
    queries = _stage(call, block, WHO, 0, MAIN, S), _stage(call, block, WHO, MAIN, TAIL, S)
    fence_async_shared()
    sync_warps()
    first, stop = spans_of(call, block.batch, rows_of(block, WHO, result_layout(S.keys), S)[0])
    scale = call.scale * LOG2_E
    reference = gl.max(_scores(queries, ring, 0, S), 1) * scale + _HEADROOM
    main = gl.full([S.rows, MAIN], 0.0, gl.float32, result_layout(MAIN))
    tail = gl.full([S.rows, TAIL], 0.0, gl.float32, result_layout(TAIL))
    totals = _own_sums(main, S)

    for index in range(block.tiles):
        scores = hidden(_scores(queries, ring, index, S), first, stop, block, block.begin + index * S.keys, S)
        exact = gl.exp2(scores * scale - reference[:, None])
        totals += _own_sums(exact, S)
        weights = gl.convert_layout(exact.to(gl.bfloat16), operand_layout(MAIN), assert_trivial=True)
        same = gl.convert_layout(weights, operand_layout(TAIL), assert_trivial=True)
        started_main = warpgroup_mma(weights, _part(ring, 2, index, S), main, is_async=True)
        started_tail = warpgroup_mma(same, _part(ring, 3, index, S), tail, is_async=True)
        main, tail, _ = warpgroup_mma_wait(0, deps=[started_main, started_tail, weights])
        mbarrier.arrive(free_barrier(ring, index, S))

    total = gl.sum(totals, 1)
    factor = gl.where((total >= _LEAST_TOTAL) & (total <= _MOST_TOTAL), 1 / total, float("nan"))
    sync_warps()
    queries[0].store(scaled(main, factor).to(gl.bfloat16))
    queries[1].store(scaled(tail, factor).to(gl.bfloat16))
    write_answers(queries[0], call, block, WHO, 0, S)
    write_answers(queries[1], call, block, WHO, MAIN, S)


@gluon.jit
def _own_sums(weights: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Four threads share a row, two columns at a time. Each sums its own, and they meet only at the end."""
    return gl.sum(gl.sum(weights.reshape([S.rows, S.keys // 8, 4, 2]), 3), 1)


@gluon.jit
def _new_slots(source: tma.tensor_descriptor, WIDTH: gl.constexpr, S: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, [S.stages, 1, 1, S.keys, WIDTH], source.layout)


@Launcher
@gluon.jit(do_not_specialize=NOT_SPECIALISED, do_not_specialize_on_alignment=["spans"])
def vision_fmha(
    q: gl.tensor,
    k: gl.tensor,
    k_tail: gl.tensor,
    v: gl.tensor,
    v_tail: gl.tensor,
    out: gl.tensor,
    spans: gl.tensor,
    q_batch: gl.tensor,
    q_head: gl.tensor,
    q_row: gl.tensor,
    query_count: gl.tensor,
    key_count: gl.tensor,
    band_first: gl.tensor,
    band_stop: gl.tensor,
    has_spans: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    call = Call(
        q,
        out,
        spans,
        None,
        None,
        q_batch,
        q_head,
        q_row,
        query_count,
        key_count,
        band_first,
        band_stop,
        has_spans,
        scale,
    )
    gdc_wait()  # it is launched while the kernel before it still runs
    block = find_block(call, S)
    slots = _new_slots(k, MAIN, S), _new_slots(k_tail, TAIL, S), _new_slots(v, MAIN, S), _new_slots(v_tail, TAIL, S)
    ring = Ring(slots, new_barriers(S.stages, 1), new_barriers(S.stages, S.consumers))
    gl.warp_specialize(
        [
            (_consume, (call, block, ring, gl.constexpr(0), S)),
            (_consume, (call, block, ring, gl.constexpr(1), S)),
            (_consume, (call, block, ring, gl.constexpr(2), S)),
            (_consume, (call, block, ring, gl.constexpr(3), S)),
            (_load, ((k, k_tail, v, v_tail), ring, block, S)),
        ],
        [4, 4, 4, 1],
        [112, 112, 112, 24],  # registers
    )
