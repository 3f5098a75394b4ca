"""Attention with Q and K multiplied in INT8, each row on a scale of its own.

Keys share a large offset, which would use up their eight bits. Taking one vector from all the keys
that a query sees does not change its softmax, so each segment (an image, a window, a prompt) is
centred first. Q is quantised inside the flash kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..profiles.attention_tiles import Profile
from ..reference.attention import Mask
from .attention import aligned, for_each_row, launch, row_strides, split_head
from .flash import load_dims
from .int8 import quantise_rows, steps_length
from .launcher import Launcher

_GOLDEN = tl.constexpr(0x9E3779B9)  # the golden ratio's fraction, in 32 bits


@Launcher
@triton.jit(
    do_not_specialize=["k_batch", "k_head", "k_row", "segments_batch", "key_count"],
    do_not_specialize_on_alignment=["open_keys"],
)
def _quantise_keys(
    k: tl.tensor,
    segments: tl.tensor,
    open_keys: tl.tensor | None,
    k8: tl.tensor,
    steps: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_row: tl.tensor,
    segments_batch: tl.tensor,
    key_count: tl.tensor,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    k += (batch * k_batch + head * k_head) * 8
    key = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = key < key_count
    bounds = segments + batch * segments_batch + 2 * key
    first, stop = tl.load(bounds, live, 0), tl.load(bounds + 1, live, 0)
    main = load_dims(k + key.to(tl.int64) * k_row * 8, live, 0, MAIN, DIM).to(tl.float32)
    tail = load_dims(k + key.to(tl.int64) * k_row * 8, live, MAIN, TAIL, DIM).to(tl.float32) if TAIL else None

    # Any centre is exact, so the mean of a sample will do, and K needs no pass of its own. The golden
    # ratio spreads the sample without falling in step with an image's rows.
    fraction = tl.arange(0, BLOCK).to(tl.int64) * _GOLDEN & 0xFFFFFFFF
    begin = tl.min(tl.where(first < stop, first, key_count))
    while begin < key_count:
        inside = (first == begin) & (first < stop)
        end = tl.max(tl.where(inside, stop, 0))
        picked = begin + (fraction * (end - begin) >> 32)
        usable = picked < end
        if open_keys is not None:
            usable &= tl.load(open_keys + batch * key_count + picked)
        share = 1 / tl.maximum(tl.sum(usable.to(tl.float32)), 1.0)
        sample = k + picked * k_row * 8
        centre = tl.sum(load_dims(sample, usable, 0, MAIN, DIM).to(tl.float32), 0) * share
        main -= tl.where(inside[:, None], centre[None, :], 0.0)
        if TAIL:
            tail_centre = tl.sum(load_dims(sample, usable, MAIN, TAIL, DIM).to(tl.float32), 0) * share
            tail -= tl.where(inside[:, None], tail_centre[None, :], 0.0)
        begin = tl.min(tl.where((first >= end) & (first < stop), first, key_count))

    main8, tail8, step = quantise_rows(main, tail)
    pair = batch * tl.num_programs(1) + head
    tl.store(steps + pair * steps_length(key_count) + key, step, live)
    rows = (k8 + (pair * key_count + key) * (MAIN + TAIL))[:, None]
    tl.store(rows + tl.arange(0, MAIN)[None, :], main8, live[:, None])
    if TAIL:
        tl.store(rows + MAIN + tl.arange(0, TAIL)[None, :], tail8, live[:, None])


def segments_of(mask: Mask, queries: int, keys: int, device: torch.device) -> Tensor:
    """(B or 1, K, 2) int32: for each key, the shortest run round it that cuts no query's span.

    The run is empty for a key that no span covers.
    """
    if mask.spans is None:
        band_first, band_stop = mask.band(queries, keys)
        seen = max(band_first, 0), min(band_stop + queries - 1, keys)
        segments = torch.zeros(1, keys, 2, dtype=torch.int32, device=device)
        segments[0, seen[0] : seen[1], 0], segments[0, seen[0] : seen[1], 1] = seen
        return segments
    first, stop = mask.spans.clamp(0, keys).long().unbind(-1)
    index = torch.arange(keys, device=device)
    furthest = first.new_zeros(len(first), keys + 1).scatter_reduce_(1, first, stop, "amax")
    reach = furthest[:, :keys].cummax(1).values  # how far the spans that begin at or before a key go
    stops = torch.where(reach <= index + 1, index + 1, keys).flip(1).cummin(1).values.flip(1)
    firsts = torch.searchsorted(stops, stops)
    return torch.stack([firsts, stops], -1).where((reach > index)[..., None], 0).int()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Mask,
    sinks: Tensor | None,
    profile: Profile,
    out: Tensor | None = None,
) -> Tensor:
    """As the exact kernel, to within the rounding of Q and K. `k` is left as it is."""
    k = aligned(k)
    batch, kv_heads, keys, dim = k.shape
    lengths = q.shape[2], keys, k.device
    if lengths not in mask.derived:
        mask.derived[lengths] = segments_of(mask, *lengths)
    # A sink's logit would not move with the keys, so with sinks nothing is centred.
    segments = mask.derived[lengths] if sinks is None else torch.zeros_like(mask.derived[lengths])
    main, tail = split_head(dim, int8=True)
    k8 = k.new_empty((batch, kv_heads, keys, main + tail), dtype=torch.int8)
    steps = k.new_empty((batch, kv_heads, steps_length.fn(keys)), dtype=torch.float32)
    block = min(64, 8192 // main)
    _quantise_keys(
        (-(-keys // block), kv_heads, batch),
        (k, segments, for_each_row(mask.keys, batch), k8, steps),
        (*row_strides(k), 2 * keys if len(segments) > 1 else 0, keys),
        (dim, main, tail, block),
        num_warps=8,
    )
    return launch(q, k8, steps, v, scale, mask, sinks, profile, out)
