"""Split-KV attention for one token: many programs share a row's keys, and a second kernel joins them in order."""

import triton
import triton.language as tl
from torch import Tensor

from ..profiles.attention_tiles import step_tile
from ..profiles.gpu import describe
from ..reference.decode_attention import MAX_SPLITS
from .flash import load_dims
from .launcher import Launcher, take_short_turn, take_turn
from .softmax import FLOOR, LOG2_E, absorb, normaliser
from .tiles import prefetch

JOINED_DIMS = 32
_SHORT_CACHE = 4096  # slots. With 16,384, letting the next kernel start at once cost a sixth


@Launcher
@triton.jit(
    do_not_specialize=["q_row", "q_head", "out_row", "out_head", "slots"],
    do_not_specialize_on_alignment=["q", "lengths", "sinks", "out"],
)
def _attend_split(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    lengths: tl.tensor,
    scratch: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    split, splits, kv_head, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.program_id(2)
    pair = row * tl.num_programs(1) + kv_head
    corner = pair.to(tl.int64) * slots * DIM
    if SHORT:
        lines = tl.minimum(split * KEYS * DIM + tl.arange(0, KEYS * WIDTH // 64) * 64, slots * DIM - 1)
        prefetch(k_cache + corner + lines)
        prefetch(v_cache + corner + lines)
    # Unsplit, these programs run long. Those of the next kernel would meanwhile crowd onto the emptiest processors.
    if splits > 1:
        take_turn(EARLY and not SHORT)
        take_short_turn(SHORT)
    elif EARLY:
        tl.extra.cuda.gdc_wait()
    length = tl.minimum(tl.load(lengths + row), slots)
    member = tl.arange(0, ROWS)
    live = member < GROUP
    queries = load_dims(q + row * q_row + (kv_head * GROUP + member) * q_head, live, 0, WIDTH, DIM)

    row_scale = tl.full((ROWS,), LOG2_E, tl.float32) * scale
    top = tl.full((ROWS,), FLOOR, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, WIDTH), tl.float32)
    # The splits take tiles in turn, which shares out any length evenly.
    for start in tl.range(split * KEYS, length, splits * KEYS):
        slot = start + tl.arange(0, KEYS)
        keys = load_dims(k_cache + corner + slot * DIM, slot < length, 0, WIDTH, DIM)
        values = load_dims(v_cache + corner + slot * DIM, slot < length, 0, WIDTH, DIM)
        scores = tl.where((slot < length)[None, :], tl.dot(queries, keys.T, input_precision="ieee"), -float("inf"))
        weights, shrink, top, total = absorb(scores, row_scale, top, total)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink[:, None], input_precision="ieee")

    dims = tl.arange(0, WIDTH)[None, :]
    if splits == 1:  # many rows fill the GPU by themselves, and joining nothing would take a tenth of their time
        head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
        answers = weighted * normaliser(top, total, sinks, head)[:, None]
        tl.store(out + row * out_row + head[:, None] * out_head + dims, answers, live[:, None] & (dims < DIM))
    else:
        part = (pair * GROUP + member) * splits + split
        tl.store(scratch + part[:, None] * DIM + dims, weighted, live[:, None] & (dims < DIM))
        statistics = scratch + tl.num_programs(2) * tl.num_programs(1) * GROUP * splits * DIM
        tl.store(statistics + 2 * part, top, live)
        tl.store(statistics + 2 * part + 1, total, live)


@Launcher
@triton.jit(do_not_specialize=["out_row", "out_head", "splits"], do_not_specialize_on_alignment=["sinks", "out"])
def join_splits(
    scratch: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    head, row = tl.program_id(1), tl.program_id(2)
    first = tl.program_id(0) * WIDTH
    live = tl.arange(0, SPLITS) < splits
    part = (row * tl.num_programs(1) + head) * splits + tl.arange(0, SPLITS)
    statistics = scratch + tl.num_programs(2) * tl.num_programs(1) * splits * DIM
    take_short_turn(SHORT)
    if EARLY and not SHORT:
        tl.extra.cuda.gdc_wait()
    weighted = load_dims(scratch + part * DIM, live, first, WIDTH, DIM)
    tops, totals = tl.load(statistics + 2 * part, live, FLOOR), tl.load(statistics + 2 * part + 1, live, 0.0)
    top = tl.max(tops)
    shrink = tl.exp2(tops - top)
    answer = tl.sum(weighted * shrink[:, None], 0) * normaliser(top, tl.sum(totals * shrink), sinks, head)
    dims = first + tl.arange(0, WIDTH)
    tl.store(out + row * out_row + head * out_head + dims, answer, dims < DIM)


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    scale: float,
    sinks: Tensor | None,
    scratch: Tensor,
    out: Tensor,
) -> None:
    rows, heads, dim = q.shape
    _, kv_heads, slots, _ = k_cache.shape
    whole = k_cache.is_contiguous() and v_cache.is_contiguous() and lengths.is_contiguous()
    if not whole or q.stride(2) != 1 or out.stride(2) != 1:
        raise ValueError("the caches, the lengths and each head of q and out must be contiguous")
    room = scratch.numel() // (rows * heads * (dim + 2))
    if not room:
        raise ValueError("the scratch buffer was made for a smaller call")
    gpu, group, width = describe(q.device), heads // kv_heads, padded(dim)
    keys, stages = step_tile(gpu, width * q.element_size())
    splits = min(max(1, 2 * gpu.processors // (rows * kv_heads)), -(-slots // keys), MAX_SPLITS, room)
    # From Hopper on, a kernel can be launched while the one before it still runs, and wait inside.
    early = gpu.sm >= 90
    options = {"launch_pdl": True} if early else {}
    sinks = None if sinks is None else sinks.contiguous()
    _attend_split(
        (splits, kv_heads, rows),
        (q, k_cache, v_cache, lengths, scratch, sinks, out),
        (*q.stride()[:2], *out.stride()[:2], slots, float(scale)),
        (group, dim, padded(group), keys, width, early, early and slots <= _SHORT_CACHE),
        num_warps=4,
        num_stages=stages,
        **options,
    )
    join_splits(
        (-(-dim // JOINED_DIMS), heads, rows if splits > 1 else 0),  # an empty grid compiles it for fewer rows
        (scratch, sinks, out),
        (*out.stride()[:2], splits),
        (dim, JOINED_DIMS, MAX_SPLITS, early, early and slots <= _SHORT_CACHE),
        num_warps=1,
        **options,
    )


def padded(size: int) -> int:
    """A side of a matrix product is a power of two, and at least 16."""
    return max(16, 1 << (size - 1).bit_length())
