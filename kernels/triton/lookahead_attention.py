"""Split-KV attention for a few tokens of one sequence, which share each read of its keys."""

import triton
import triton.language as tl
from torch import Tensor

from ..profiles.attention_tiles import step_tile
from ..profiles.gpu import describe
from ..reference.decode_attention import MAX_SPLITS
from ..reference.lookahead_attention import SPARE_SLOTS
from .decode_attention import JOINED_DIMS, join_splits, padded
from .flash import load_dims
from .launcher import Launcher, take_turn
from .softmax import FLOOR, LOG2_E, absorb

_TILE_BYTES = 8192  # of queries


@Launcher
@triton.jit(do_not_specialize=["tokens", "slots", "held"], do_not_specialize_on_alignment=["cached", "places"])
def _attend_ahead(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    cached: tl.tensor,
    places: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    held: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)  # with short turns, as for one token, a check of a quantised model took half as long again
    split, splits, kv_head, kv_heads = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    query = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    live = query < tokens * GROUP
    head = (query // GROUP * kv_heads + kv_head) * GROUP + query % GROUP  # counted over all tokens
    queries = load_dims(q + head * DIM, live, 0, WIDTH, DIM)
    place = tl.load(places + query // GROUP, live, 0).to(tl.int32)
    count = tl.load(cached).to(tl.int32)
    filled = tl.minimum(count, held)
    length = filled + tl.max(place) + 1  # the spare slots are read as if they followed the filled ones
    corner = kv_head.to(tl.int64) * slots * DIM

    row_scale = tl.full((ROWS,), LOG2_E, tl.float32) * scale
    top = tl.full((ROWS,), FLOOR, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in tl.range(split * KEYS, length, splits * KEYS):
        key = start + tl.arange(0, KEYS)
        slot = tl.where(key < filled, key, key - filled + held)
        keys = load_dims(k_cache + corner + slot * DIM, key < length, 0, WIDTH, DIM)
        values = load_dims(v_cache + corner + slot * DIM, key < length, 0, WIDTH, DIM)
        behind = place[:, None] + tl.where(key < filled, (count - 1 - key) % held + 1, filled - key)[None, :]
        scores = tl.dot(queries, keys.T, input_precision="ieee")
        scores = tl.where((behind >= 0) & (behind < held), scores, -float("inf"))
        weights, shrink, top, total = absorb(scores, row_scale, top, total)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink[:, None], input_precision="ieee")

    part, dims = head * splits + split, tl.arange(0, WIDTH)[None, :]
    tl.store(scratch + part[:, None] * DIM + dims, weighted, live[:, None] & (dims < DIM))
    statistics = scratch + tokens * kv_heads * GROUP * splits * DIM
    tl.store(statistics + 2 * part, top, live)
    tl.store(statistics + 2 * part + 1, total, live)


def lookahead_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cached: Tensor,
    places: Tensor,
    scale: float,
    scratch: Tensor,
    out: Tensor,
) -> None:
    (tokens, heads, dim), (kv_heads, slots, _) = q.shape, k_cache.shape
    if not all(each.is_contiguous() for each in (q, k_cache, v_cache, places, out)):
        raise ValueError("q, the caches, the places and out must be contiguous")
    room = scratch.numel() // (tokens * heads * (dim + 2))
    if not room:
        raise ValueError("the scratch buffer was made for a smaller call")
    gpu, group, width = describe(q.device), heads // kv_heads, padded(dim)
    keys, stages = step_tile(gpu, width * q.element_size())
    rows = padded(min(tokens * group, _TILE_BYTES // (width * q.element_size())))
    tiles = -(-tokens * group // rows)
    splits = min(max(1, 2 * gpu.processors // (tiles * kv_heads)), -(-slots // keys), MAX_SPLITS, room)
    early = gpu.sm >= 90
    options = {"launch_pdl": True} if early else {}
    _attend_ahead(
        (splits, kv_heads, tiles),
        (q, k_cache, v_cache, cached, places, scratch),
        (tokens, slots, slots - SPARE_SLOTS, float(scale)),
        (group, dim, rows, keys, width, early),
        num_warps=4,
        num_stages=stages,
        **options,
    )
    join_splits(
        (-(-dim // JOINED_DIMS), heads, tokens),
        (scratch, None, out),
        (*out.stride()[:2], splits),
        (dim, JOINED_DIMS, MAX_SPLITS, early, False),
        num_warps=1,
        **options,
    )
