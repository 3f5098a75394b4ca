"""Flash attention for RDNA4 (gfx12) and the heads of vision encoders.

A program takes 128 queries of one head, 16 to a wave, and walks over their keys 32 at a time. The products are
oriented so that a lane holds one query. Its scores are then already the operand of the second product, so the
softmax weights never leave the registers. K and V pass through LDS, V transposed, so that each operand is one
16-byte read, and the next tile is on its way from memory while this one is multiplied.

Every branch is taken by the whole workgroup: indices are clamped where another kernel would mask a load.
"""

from dataclasses import fields

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDWMMALayout
from triton.experimental.gluon.language.amd.cdna3 import buffer_load, buffer_store  # gfx12 has them too
from triton.experimental.gluon.language.amd.rdna4 import wmma

from ..triton.launcher import Launcher
from ..triton.softmax import FLOOR, LOG2_E

WAVES = 8
ROWS = gl.constexpr(16 * WAVES)
KEYS = gl.constexpr(32)
# A head is 64 dims and perhaps a tail, which is its last 16. So at 72 the two overlap by 8.
_MAIN = gl.constexpr(64)
_TAIL = gl.constexpr(16)

# Triton 3.6 has another name for the barrier, and takes the number of waves along each side in place of their bases.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_BY_BASES = any(field.name == "warp_bases" for field in fields(AMDWMMALayout))
_RESULT = gl.constexpr(AMDWMMALayout(2, True, [[1, 0], [2, 0], [4, 0]] if _BY_BASES else [WAVES, 1]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _RESULT.value, 8))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _RESULT.value, 8))
_EACH_ROW = gl.constexpr(gl.SliceLayout(1, _RESULT.value))
# Each wave holds all the rows, so it reduces them without LDS.
_ALL_ROWS = gl.constexpr(gl.BlockedLayout([4], [32], [WAVES], [0]))

# Who fetches what of a (keys, dims) tile. A lane takes V from two keys, which are one word once transposed.
_K_MAIN = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WAVES, 1], [1, 0]))
_K_TAIL = gl.constexpr(gl.BlockedLayout([1, 2], [4, 8], [WAVES, 1], [1, 0]))
_V_MAIN = gl.constexpr(gl.BlockedLayout([2, 4], [4, 8], [4, 2], [1, 0]))
_V_TAIL = gl.constexpr(gl.BlockedLayout([2, 2], [4, 8], [4, 2], [1, 0]))


def _padded(width: int, order: list[int], *intervals: int) -> gl.constexpr:
    """A tile in LDS with 16 spare bytes after each interval, which spreads neighbouring lanes over the banks."""
    padding = [[interval, 8] for interval in intervals]
    return gl.constexpr(gl.PaddedSharedLayout.with_identity_for(padding, [KEYS.value, width], order))


_K_MAIN_LDS, _K_TAIL_LDS = _padded(64, [1, 0], 64), _padded(16, [1, 0], 16)
_V_MAIN_LDS, _V_TAIL_LDS = _padded(64, [0, 1], 32, 256), _padded(16, [0, 1], 32)


@gluon.constexpr_function
def _along_keys(layout: gl.DistributedLinearLayout) -> gl.DistributedLinearLayout:
    return gl.DistributedLinearLayout(
        sorted(layout.reg_bases, key=lambda base: base[1]), layout.lane_bases, layout.warp_bases, [], layout.shape
    )


@gluon.jit
def _columns(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _load_rows(
    corner: gl.tensor,
    stride: gl.tensor,
    last: gl.tensor,
    COUNT: gl.constexpr,
    WIDTH: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """(COUNT, WIDTH), in which the rows after `last` repeat it."""
    rows = gl.minimum(gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT)) * (stride * 8), last * (stride * 8))
    return buffer_load(corner, rows[:, None] + _columns(WIDTH, LAYOUT))


@gluon.jit
def _fetch(
    head: gl.tensor,
    stride: gl.tensor,
    start: gl.tensor,
    last: gl.tensor,
    DIM: gl.constexpr,
    MAIN_LAYOUT: gl.constexpr,
    TAIL_LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The tile of K or V that begins at key `start`. No key after `last` is read."""
    start = gl.minimum(start, last)
    corner = head + start.to(gl.int64) * stride * 8  # a buffer's own offsets reach only 2 GB
    main = _load_rows(corner, stride, last - start, KEYS, _MAIN, MAIN_LAYOUT)
    tail = _load_rows(corner + (DIM - _TAIL), stride, last - start, KEYS, _TAIL, TAIL_LAYOUT)
    return main, tail


@gluon.jit
def _keys_first(tile: gl.tensor) -> gl.tensor:
    """The same registers, numbered along the keys first. Triton 3.6 would store them two bytes at a time."""
    return gl.convert_layout(tile, _along_keys(gl.to_linear_layout(tile.type.layout, tile.shape)), assert_trivial=True)


@gluon.jit
def _spans_of(
    spans: gl.tensor, query: gl.tensor, key_count: gl.tensor, band: gl.tuple, has_spans: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Each query's first key, and one past its last."""
    if has_spans != 0:
        first, stop = buffer_load(spans, 2 * query), buffer_load(spans, 2 * query + 1)
    else:
        first, stop = query + band[0], query + band[1]
    return gl.maximum(first, 0), gl.minimum(stop, key_count)


@gluon.jit
def _rounded(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """gfx12 has no instruction that rounds to bf16. Ties may go up, and that takes one addition."""
    if DTYPE.is_bf16():
        halves = ((weights.to(gl.uint32, bitcast=True) + 0x8000) >> 16).to(gl.uint16).to(DTYPE, bitcast=True)
    else:
        halves = weights.to(DTYPE)
    return halves


@Launcher
@gluon.jit(
    do_not_specialize=[
        *("q_batch", "q_head", "q_row", "k_batch", "k_head", "k_row", "v_batch", "v_head", "v_row"),
        *("group", "query_count", "key_count", "band_first", "band_stop", "has_spans"),
    ],
    do_not_specialize_on_alignment=["spans"],
)
def rdna4_flash(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    spans: gl.tensor,
    # Strides, in units of 16 bytes.
    q_batch: gl.tensor,
    q_head: gl.tensor,
    q_row: gl.tensor,
    k_batch: gl.tensor,
    k_head: gl.tensor,
    k_row: gl.tensor,
    v_batch: gl.tensor,
    v_head: gl.tensor,
    v_row: gl.tensor,
    group: gl.tensor,
    query_count: gl.tensor,
    key_count: gl.tensor,
    band_first: gl.tensor,
    band_stop: gl.tensor,
    has_spans: gl.tensor,
    scale: gl.tensor,
    DIM: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype.element_ty
    OVERLAP: gl.constexpr = _MAIN + _TAIL - DIM
    HAS_TAIL: gl.constexpr = DIM > _MAIN
    # Where V's tail repeats dims, it holds ones instead, and the product then sums the weights for nothing.
    SUMS_IN_TAIL: gl.constexpr = HAS_TAIL and OVERLAP > 0
    top_row, head, batch = gl.program_id(0) * ROWS, gl.program_id(1), gl.program_id(2).to(gl.int64)
    last_row, kv_head = gl.minimum(query_count - top_row, ROWS) - 1, (head // group).to(gl.int64)
    q += (batch * q_batch + head.to(gl.int64) * q_head + top_row.to(gl.int64) * q_row) * 8
    k += (batch * k_batch + kv_head * k_head) * 8
    v += (batch * v_batch + kv_head * v_head) * 8
    spans += batch * query_count * 2

    # Keys from `begin` to `end` are seen by some row, and those from `clear_begin` to `clear_end` by every row.
    # Rows that see nothing go along with the others, and are zeroed at the end.
    band = band_first, band_stop
    query = top_row + gl.minimum(gl.arange(0, ROWS, _ALL_ROWS), last_row)
    firsts, stops = _spans_of(spans, query, key_count, band, has_spans)
    sees = firsts < stops
    begin, clear_begin = gl.min(gl.where(sees, firsts, key_count), 0), gl.max(gl.where(sees, firsts, 0), 0)
    end, clear_end = gl.max(gl.where(sees, stops, 0), 0), gl.min(gl.where(sees, stops, key_count), 0)
    last_key = gl.maximum(end - 1, 0)
    row = gl.arange(0, ROWS, _EACH_ROW)
    first, stop = _spans_of(spans, top_row + gl.minimum(row, last_row), key_count, band, has_spans)

    q_main = _load_rows(q, q_row, last_row, ROWS, _MAIN, _LEFT)
    k_main_lds = gl.allocate_shared_memory(DTYPE, [KEYS, _MAIN], _K_MAIN_LDS)
    v_main_lds = gl.allocate_shared_memory(DTYPE, [KEYS, _MAIN], _V_MAIN_LDS)
    if HAS_TAIL:
        q_tail = _load_rows(q + (DIM - _TAIL), q_row, last_row, ROWS, _TAIL, _LEFT)
        q_tail = gl.where(_columns(_TAIL, _LEFT) < OVERLAP, gl.zeros_like(q_tail), q_tail)
        k_tail_lds = gl.allocate_shared_memory(DTYPE, [KEYS, _TAIL], _K_TAIL_LDS)
        v_tail_lds = gl.allocate_shared_memory(DTYPE, [KEYS, _TAIL], _V_TAIL_LDS)
    k_main, k_tail = _fetch(k, k_row, begin, last_key, DIM, _K_MAIN, _K_TAIL)
    v_main, v_tail = _fetch(v, v_row, begin, last_key, DIM, _V_MAIN, _V_TAIL)

    scale *= LOG2_E
    top = gl.full([ROWS], FLOOR, gl.float32, _EACH_ROW)
    total = gl.zeros([ROWS], gl.float32, _EACH_ROW)
    sum_main = gl.zeros([ROWS, _MAIN], gl.float32, _RESULT)
    sum_tail = gl.zeros([ROWS, _TAIL], gl.float32, _RESULT)
    for start in range(begin, end, KEYS):
        # The mask is the product's starting value. LLVM would move the fetch down past any later branch.
        scores = gl.zeros([ROWS, KEYS], gl.float32, _RESULT)
        if (start < clear_begin) | (start + KEYS > clear_end):
            # Unsigned, a key before the span is far beyond it, so one comparison serves for both ends.
            place = (_columns(KEYS, _RESULT) + (start - first)[:, None]).to(gl.uint32)
            scores = gl.where(place < (stop - first).to(gl.uint32)[:, None], scores, -float("inf"))
        _barrier()
        k_main_lds.store(k_main)
        v_main_lds.store(_keys_first(v_main))
        if HAS_TAIL:
            k_tail_lds.store(k_tail)
            v_tail = gl.where(_columns(_TAIL, _V_TAIL) < OVERLAP, gl.full_like(v_tail, 1), v_tail)
            v_tail_lds.store(_keys_first(v_tail))
        # Left to itself, Triton would put this barrier after the fetch, and wait there for the loads.
        _barrier()
        k_main, k_tail = _fetch(k, k_row, start + KEYS, last_key, DIM, _K_MAIN, _K_TAIL)
        v_main, v_tail = _fetch(v, v_row, start + KEYS, last_key, DIM, _V_MAIN, _V_TAIL)
        # No instruction, but LLVM moves no load across it. It would delay the fetch to save registers.
        gl.inline_asm_elementwise("", "=s", [], gl.int32, is_pure=False, pack=1)

        scores = wmma(q_main, k_main_lds.permute([1, 0]).load(_RIGHT), scores)
        if HAS_TAIL:
            scores = wmma(q_tail, k_tail_lds.permute([1, 0]).load(_RIGHT), scores)
        new_top = gl.maximum(top, gl.max(scores, 1) * scale)
        weights = gl.exp2(scores * scale - new_top[:, None])
        shrink = gl.exp2(top - new_top)
        top = new_top
        if not SUMS_IN_TAIL:
            total = total * shrink + gl.sum(weights, 1)
        operand = gl.convert_layout(_rounded(weights, DTYPE), _LEFT, assert_trivial=True)
        sum_main = wmma(operand, v_main_lds.load(_RIGHT), sum_main * shrink[:, None])
        if HAS_TAIL:
            sum_tail = wmma(operand, v_tail_lds.load(_RIGHT), sum_tail * shrink[:, None])

    tail_dims = _columns(_TAIL, _RESULT)
    if SUMS_IN_TAIL:
        total = gl.sum(gl.where(tail_dims == 0, sum_tail, 0.0), 1)
    factor, seeing, live = (1 / total)[:, None], (first < stop)[:, None], (row <= last_row)[:, None]
    heads = gl.num_programs(1)
    out += ((batch * query_count + top_row) * heads + head) * DIM
    places = row[:, None] * (heads * DIM)
    buffer_store(gl.where(seeing, sum_main * factor, 0.0).to(DTYPE), out, places + _columns(_MAIN, _RESULT), live)
    if HAS_TAIL:
        answer = gl.where(seeing, sum_tail * factor, 0.0).to(DTYPE)
        buffer_store(answer, out + (DIM - _TAIL), places + tail_dims, live & (tail_dims >= OVERLAP))
