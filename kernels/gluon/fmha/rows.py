"""What a consumer does with its rows on any chip: their queries, spans, softmax and answers.

A row is a (query, head) pair of one KV head, so that the heads of a group share each tile of K and V.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...triton.softmax import FLOOR, LOG2_E

# Triton 3.6 has the first name, and 3.8 the second.
sync_warps = getattr(gl, "thread_barrier", None) or gl.barrier
NOT_SPECIALISED = "q_batch", "q_head", "q_row", "query_count", "key_count", "band_first", "band_stop", "has_spans"


class Call(NamedTuple):
    q: gl.tensor
    out: gl.tensor
    spans: gl.tensor
    open_keys: gl.tensor | None
    sinks: gl.tensor | None
    q_batch: gl.tensor  # strides, in units of 16 bytes
    q_head: gl.tensor
    q_row: gl.tensor
    query_count: gl.tensor
    key_count: gl.tensor
    band_first: gl.tensor
    band_stop: gl.tensor
    has_spans: gl.tensor
    scale: gl.tensor


class Block(NamedTuple):
    """One program's work. Every role gets the same copy: roles that counted tiles differently would hang."""

    batch: gl.tensor
    kv_head: gl.tensor
    first_row: gl.tensor
    begin: gl.tensor  # the first key that any row sees
    tiles: gl.tensor  # at least 1
    clear_begin: gl.tensor  # keys from here to `clear_end` need no mask
    clear_end: gl.tensor


class Softmax(NamedTuple):
    first: gl.tensor  # each row's span
    stop: gl.tensor
    top: gl.tensor  # its largest score so far, in base 2
    total: gl.tensor


@gluon.constexpr_function
def _coalesced(width: int) -> gl.BlockedLayout:
    lanes = min(width // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def spans_of(call: Call, batch: gl.tensor, query: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    first, stop = query + call.band_first, query + call.band_stop
    if call.has_spans != 0:
        pair = call.spans + 2 * (batch.to(gl.int64) * call.query_count + query)
        first, stop = gl.load(pair, query < call.query_count, 0), gl.load(pair + 1, query < call.query_count, 0)
    return gl.maximum(first, 0), gl.minimum(stop, call.key_count)


@gluon.jit
def find_block(call: Call, S: gl.constexpr) -> Block:
    """The grid's first axis holds the blocks of a few KV heads in turn. Late queries see the most, and go first."""
    ROWS: gl.constexpr = S.consumers * S.rows
    together = S.kv_heads // gl.num_programs(1)
    batch, kv_head = gl.program_id(2), gl.program_id(1) * together + gl.program_id(0) % together
    first_row = (gl.num_programs(0) - 1 - gl.program_id(0)) // together * ROWS
    earliest, latest = first_row // S.group, gl.minimum((first_row + ROWS - 1) // S.group, call.query_count - 1)
    begin, clear_begin = gl.maximum(earliest + call.band_first, 0), latest + call.band_first
    end = gl.minimum(latest + call.band_stop, call.key_count)
    clear_end = gl.minimum(earliest + call.band_stop, call.key_count)
    if call.has_spans != 0:
        query = gl.minimum(earliest + gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0])), latest)
        first, stop = spans_of(call, batch, query)
        # Rows that see nothing go along with the others, and are zeroed at the end.
        sees = first < stop
        begin, clear_begin = gl.min(gl.where(sees, first, call.key_count), 0), gl.max(gl.where(sees, first, 0), 0)
        end, clear_end = gl.max(gl.where(sees, stop, 0), 0), gl.min(gl.where(sees, stop, call.key_count), 0)
    begin = gl.minimum(begin, call.key_count - 1)
    tiles = gl.maximum((end - begin + S.keys - 1) // S.keys, 1)
    return Block(batch, kv_head, first_row, begin, tiles, clear_begin, clear_end)


@gluon.jit
def rows_of(block: Block, WHO: gl.constexpr, LAYOUT: gl.constexpr, S: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The query and the head of each of consumer WHO's rows."""
    row = block.first_row + WHO * S.rows + gl.arange(0, S.rows, gl.SliceLayout(1, LAYOUT))
    return row // S.group, block.kv_head * S.group + row % S.group


@gluon.jit
def new_staging(DTYPE: gl.constexpr, S: gl.constexpr) -> gl.shared_memory_descriptor:
    """It holds a consumer's Q, and in the end its answers."""
    return gl.allocate_shared_memory(
        DTYPE, [S.rows, S.dim], gl.NVMMASharedLayout.get_default_for([S.rows, S.dim], DTYPE)
    )


@gluon.jit
def _dims(
    call: Call, query: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr, S: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """WIDTH dims from FIRST on, and which of them exist in each row."""
    dims = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, _coalesced(WIDTH)))[None, :]
    inside = (query < call.query_count)[:, None]
    return dims, inside & (dims < S.dim) if S.dim < FIRST + WIDTH else inside


@gluon.jit
def load_queries(
    call: Call, block: Block, WHO: gl.constexpr, FIRST: gl.constexpr, WIDTH: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """By hand, since a group's rows are no box that TMA could copy."""
    query, head = rows_of(block, WHO, _coalesced(WIDTH), S)
    offset = block.batch.to(gl.int64) * call.q_batch + head.to(gl.int64) * call.q_head + query.to(gl.int64) * call.q_row
    dims, inside = _dims(call, query, FIRST, WIDTH, S)
    return gl.load((call.q + offset * 8)[:, None] + dims, inside, 0.0)


@gluon.jit
def stage_queries(
    call: Call, block: Block, staging: gl.shared_memory_descriptor, WHO: gl.constexpr, S: gl.constexpr
) -> None:
    staging.store(load_queries(call, block, WHO, 0, S.dim, S))
    fence_async_shared()
    sync_warps()


@gluon.jit
def new_softmax(call: Call, block: Block, WHO: gl.constexpr, LAYOUT: gl.constexpr, S: gl.constexpr) -> Softmax:
    first, stop = spans_of(call, block.batch, rows_of(block, WHO, LAYOUT, S)[0])
    top = gl.full([S.rows], FLOOR, gl.float32, gl.SliceLayout(1, LAYOUT))
    return Softmax(first, stop, top, gl.full([S.rows], 0.0, gl.float32, gl.SliceLayout(1, LAYOUT)))


@gluon.jit
def hidden(
    scores: gl.tensor, first: gl.tensor, stop: gl.tensor, block: Block, start: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    """The tile of keys from `start` on, with minus infinity outside each row's span."""
    if (start < block.clear_begin) | (start + S.keys > block.clear_end):
        offsets = gl.arange(0, S.keys, gl.SliceLayout(0, scores.type.layout))[None, :]
        seen = (offsets >= (first - start)[:, None]) & (offsets < (stop - start)[:, None])
        scores = gl.where(seen, scores, -float("inf"))
    return scores


@gluon.jit
def absorb(
    scores: gl.tensor, softmax: Softmax, call: Call, block: Block, index: gl.tensor, S: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, Softmax]:
    """Take in a tile of unscaled scores. Gives its weights, the factor by which earlier sums shrink, and the state."""
    start = block.begin + index * S.keys
    if call.open_keys is not None:
        offsets = gl.arange(0, S.keys, gl.SliceLayout(0, scores.type.layout))
        row = call.open_keys + block.batch.to(gl.int64) * call.key_count + start
        scores = gl.where(gl.load(row + offsets, offsets < call.key_count - start, 0)[None, :], scores, -float("inf"))
    scores = hidden(scores, softmax.first, softmax.stop, block, start, S)
    scale = call.scale * LOG2_E
    top = gl.maximum(softmax.top, gl.max(scores, 1) * scale)
    weights, shrink = gl.exp2(scores * scale - top[:, None]), gl.exp2(softmax.top - top)
    return weights, shrink, Softmax(softmax.first, softmax.stop, top, softmax.total * shrink + gl.sum(weights, 1))


@gluon.jit
def scaled(sums: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return sums * gl.convert_layout(factor, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def normaliser(softmax: Softmax, call: Call, block: Block, WHO: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """What turns a row's weighted sum into its answer; zero for a row that saw nothing."""
    total = softmax.total
    if call.sinks is not None:
        LAYOUT: gl.constexpr = total.type.layout.parent
        head = rows_of(block, WHO, LAYOUT, S)[1]
        total += gl.exp2(gl.load(call.sinks + head).to(gl.float32) * LOG2_E - softmax.top)
    return gl.where((softmax.first < softmax.stop) & (total != 0), 1 / total, 0.0)


@gluon.jit
def write_answers(
    staged: gl.shared_memory_descriptor,
    call: Call,
    block: Block,
    WHO: gl.constexpr,
    FIRST: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """The dims from FIRST on. From shared memory, so that each warp writes whole rows."""
    WIDTH: gl.constexpr = staged.shape[1]
    query, head = rows_of(block, WHO, _coalesced(WIDTH), S)
    token = block.batch.to(gl.int64) * call.query_count + query
    rows = call.out + (token * (S.kv_heads * S.group) + head) * S.dim
    dims, inside = _dims(call, query, FIRST, WIDTH, S)
    gl.store(rows[:, None] + dims, staged.load(_coalesced(WIDTH)), inside)
