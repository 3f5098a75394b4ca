"""The flash-attention kernel behind `rdna4_h72`, `blackwell_fmha` and the built-in `sage`.

Every mask comes down to one span of keys for each query. A program takes a block of rows, which
are the (query, head) pairs of one KV head, and walks over the keys that any of them sees. So
packed images, windows and padding cost nothing for the keys that they hide.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .int8 import quantise_rows, steps_length
from .launcher import Launcher
from .softmax import FLOOR, LOG2_E, absorb, normaliser


@dataclass(frozen=True, eq=False)  # made once for each variant, and hashed at every launch
class Shape:
    """What one compiled variant is made for. Lengths, strides and the kind of span are not in it."""

    kv_heads: int
    group: int
    dim: int
    main: int  # a head is a power of two and perhaps a short tail: 72 is 64 + 16 and not 128
    tail: int
    key_dim: int  # INT8 keys are stored with a longer tail, padded with zeros
    key_tail: int
    value_width: int  # how much of `main` one program answers for
    rows: int
    keys: int
    descriptors: bool
    # Start each tile's main product at the end of the tile before. Hopper then waits once a tile, for the tail's.
    ahead: bool
    early: bool  # launched while the kernel before it still runs
    always_masks: bool  # also the tiles that every row sees whole
    only_nan: bool  # another kernel has answered, with NaN for the rows that it gave up


@triton.jit
def load_dims(rows: tl.tensor, live: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """WIDTH dims from `first` on of each live row, and zeros elsewhere."""
    dims = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + dims, live[:, None] & (dims < DIM), 0.0)


@triton.jit
def _load_tile(
    source: tl.tuple,
    at: tl.tuple,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    data, batch_stride, head_stride, row_stride = source
    batch, head, start, end = at
    if S.descriptors:
        tile = data.load([batch, head, start, first]).reshape(S.keys, WIDTH)
    else:
        UNIT: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth
        corner = (
            batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride + tl.cast(start, tl.int64) * row_stride
        )
        rows = tl.arange(0, S.keys)
        dims = first + tl.arange(0, WIDTH)[None, :]
        within = rows[:, None] * (row_stride * UNIT) + dims
        tile = tl.load(data + corner * UNIT + within, (rows[:, None] < end - start) & (dims < DIM), 0.0)
    return tile


@Launcher
@triton.jit(
    do_not_specialize=[
        *("q_batch", "q_head", "q_row", "k_batch", "k_head", "k_row", "v_batch", "v_head", "v_row"),
        *("query_count", "key_count", "band_first", "band_stop", "has_spans"),
    ],
    do_not_specialize_on_alignment=["spans", "open_keys", "sinks"],
)
def flash(
    q: tl.tensor,
    k: tl.tensor,
    k_tail: tl.tensor,
    v: tl.tensor,
    v_tail: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    open_keys: tl.tensor | None,
    sinks: tl.tensor | None,
    key_steps: tl.tensor | None,  # given when K is INT8
    # Strides, in units of 16 bytes: Triton would not vectorise on a stride of 72 elements.
    q_batch: tl.tensor,
    q_head: tl.tensor,
    q_row: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_row: tl.tensor,
    v_batch: tl.tensor,
    v_head: tl.tensor,
    v_row: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    band_first: tl.tensor,
    band_stop: tl.tensor,
    has_spans: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = S.rows
    VALUE_WIDTH: tl.constexpr = S.value_width
    PARTS: tl.constexpr = S.main // VALUE_WIDTH
    program, batch = tl.program_id(0), tl.program_id(1)
    value_first = program % PARTS * VALUE_WIDTH
    blocks = tl.num_programs(0) // (PARTS * S.kv_heads)
    if S.tail:
        # These rows straddle cache lines. Programs that run together share a head, and so share the lines.
        kv_head, block = program // PARTS // blocks, blocks - 1 - program // PARTS % blocks
    else:
        # Late queries see the most keys, so they start first.
        kv_head, block = program // PARTS % S.kv_heads, blocks - 1 - program // (PARTS * S.kv_heads)
    row = block * ROWS + tl.arange(0, ROWS)
    query, head = row // S.group, kv_head * S.group + row % S.group
    live = query < query_count
    token = batch.to(tl.int64) * query_count + query

    if S.early:
        tl.extra.cuda.gdc_wait()
    if S.only_nan:
        given = tl.load(out + (token * (S.kv_heads * S.group) + head) * S.dim, live, 0.0).to(tl.float32)
        if tl.max((given != given).to(tl.int32)) == 0:
            return
    q_rows = q + (batch.to(tl.int64) * q_batch + head.to(tl.int64) * q_head + query.to(tl.int64) * q_row) * 8
    q_main = load_dims(q_rows, live, 0, S.main, S.dim)
    q_tail = load_dims(q_rows, live, S.main, S.key_tail, S.dim) if S.tail else None
    row_scale = tl.full((ROWS,), LOG2_E, tl.float32) * scale
    if key_steps is not None:
        q_main, q_tail, step = quantise_rows(q_main.to(tl.float32), None if q_tail is None else q_tail.to(tl.float32))
        row_scale *= step
        key_steps += (batch.to(tl.int64) * S.kv_heads + kv_head) * steps_length(key_count)

    # Keys from `begin` to `end` are seen by some row, and those from `clear_begin` to `clear_end` by every row.
    # Rows that see nothing go along with the others, and are zeroed at the end.
    if has_spans != 0:
        first = tl.maximum(tl.load(spans + 2 * token, live, 0), 0)
        stop = tl.minimum(tl.load(spans + 2 * token + 1, live, 0), key_count)
        begin, clear_begin = tl.min(tl.where(first < stop, first, key_count)), tl.max(tl.where(first < stop, first, 0))
        end, clear_end = tl.max(tl.where(first < stop, stop, 0)), tl.min(tl.where(first < stop, stop, key_count))
    else:
        first, stop = tl.maximum(query + band_first, 0), tl.minimum(query + band_stop, key_count)
        earliest, latest = block * ROWS // S.group, (block * ROWS + ROWS - 1) // S.group
        begin, clear_begin = tl.minimum(tl.maximum(earliest + band_first, 0), key_count), latest + band_first
        end, clear_end = tl.minimum(latest + band_stop, key_count), tl.minimum(earliest + band_stop, key_count)
    if key_steps is not None:
        begin = begin // 16 * 16  # so that the steps load as vectors

    top = tl.full((ROWS,), FLOOR, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sum_main = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    sum_tail = tl.zeros((ROWS, 16), tl.float32)
    main_keys, main_values = (k, k_batch, k_head, k_row), (v, v_batch, v_head, v_row)
    if S.ahead:
        scores = tl.dot(q_main, _load_tile(main_keys, (batch, kv_head, begin, end), 0, S.main, S.key_dim, S).T)
    # At least one tile: if the loop might not run, ptxas makes each of Hopper's matrix instructions wait for the last.
    for index in tl.range(0, tl.maximum(tl.cdiv(end - begin, S.keys), 1)):
        start = begin + index * S.keys
        at = batch, kv_head, start, end
        offsets = tl.arange(0, S.keys)
        if not S.ahead:
            keys = _load_tile(main_keys, at, 0, S.main, S.key_dim, S)
        if S.tail:
            tail_keys = _load_tile((k_tail, k_batch, k_head, k_row), at, S.main, S.key_tail, S.key_dim, S)
        if not S.ahead:
            scores = tl.dot(q_main, keys.T)
        if S.tail:
            scores = tl.dot(q_tail, tail_keys.T, scores, out_dtype=scores.dtype)
        if key_steps is not None:
            scores = scores.to(tl.float32) * tl.load(key_steps + start + offsets)[None, :]
        if open_keys is not None:
            is_open = tl.load(open_keys + batch.to(tl.int64) * key_count + start + offsets, offsets < end - start, 0)
            scores = tl.where(is_open[None, :], scores, -float("inf"))
        if S.always_masks or (start < clear_begin) | (start + S.keys > clear_end):
            seen = (offsets[None, :] >= (first - start)[:, None]) & (offsets[None, :] < (stop - start)[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        weights, shrink, top, total = absorb(scores, row_scale, top, total)
        weights = weights.to(out.dtype.element_ty)
        values = _load_tile(main_values, at, value_first, VALUE_WIDTH, S.dim, S)
        sum_main *= shrink[:, None]
        if S.tail:
            sum_tail *= shrink[:, None]
            tail_values = _load_tile((v_tail, v_batch, v_head, v_row), at, S.main, S.tail, S.dim, S)
        if S.ahead:
            keys = _load_tile(main_keys, (batch, kv_head, start + S.keys, end), 0, S.main, S.key_dim, S)
        sum_main = tl.dot(weights, values, sum_main)
        if S.tail:
            sum_tail = tl.dot(weights, tail_values, sum_tail)
        if S.ahead:
            scores = tl.dot(q_main, keys.T)

    factor, seeing = normaliser(top, total, sinks, head)[:, None], (first < stop)[:, None]
    out_rows = (out + (token * (S.kv_heads * S.group) + head) * S.dim)[:, None]
    dims = value_first + tl.arange(0, VALUE_WIDTH)[None, :]
    tl.store(out_rows + dims, tl.where(seeing, sum_main * factor, 0.0), live[:, None])
    if S.tail:
        tail_dims = S.main + tl.arange(0, S.tail)[None, :]
        tl.store(out_rows + tail_dims, tl.where(seeing, sum_tail * factor, 0.0), live[:, None] & (tail_dims < S.dim))
