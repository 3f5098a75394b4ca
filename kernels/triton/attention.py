"""Launches the flash-attention kernel. Prefill is bound by the host, so this does little."""

from functools import cache
from math import gcd

import torch
from torch import Tensor

from ..profiles.attention_tiles import Profile, Tile, always_masks, tile_for
from ..profiles.gpu import describe
from ..reference.attention import Mask
from .flash import Shape, flash
from .launcher import Descriptor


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
    """As its reference implementation. `scale` is positive, and hidden values are finite, as for SDPA."""
    return launch(q, aligned(k), None, v, scale, mask, sinks, profile, out)


def aligned(x: Tensor) -> Tensor:
    """`x` itself if every row starts on 16 bytes, as in all the models, and else a copy."""
    *strides, last = x.stride()
    if last == 1 and gcd(*strides) % 8 == 0 and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def row_strides(x: Tensor) -> tuple[int, int, int]:
    """Of batch, head and token, in units of 16 bytes."""
    batch, head, token, _ = x.stride()
    unit = 16 // x.element_size()
    return batch // unit, head // unit, token // unit


def for_each_row(x: Tensor | None, batch: int) -> Tensor | None:
    if x is None:
        return None
    return (x if x.shape[0] == batch else x.expand(batch, *x.shape[1:])).contiguous()


def spans_for(mask: Mask, batch: int, device: torch.device) -> Tensor | None:
    return _no_spans(device) if mask.spans is None else for_each_row(mask.spans, batch)


def split_head(dim: int, int8: bool) -> tuple[int, int]:
    """A power of two, and a tail for the rest if there is any. Matrix units take 32 bytes at a time."""
    main = 1 << (dim.bit_length() - 1)
    return main, 0 if dim == main else 32 if int8 else 16


def launch(
    q: Tensor,
    k: Tensor,
    key_steps: Tensor | None,
    v: Tensor,
    scale: float,
    mask: Mask,
    sinks: Tensor | None,
    profile: Profile,
    out: Tensor | None,
    only_nan: bool = False,
) -> Tensor:
    """`k` is aligned, and is INT8 if `key_steps` is given. `only_nan` skips the blocks that `out` already has."""
    q, v = aligned(q), aligned(v)
    batch, heads, queries, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    int8 = key_steps is not None
    tile = tile_for(profile, dim, int8)
    shape = _shape(kv_heads, heads // kv_heads, dim, int8, tile, profile, describe(q.device).sm >= 90, only_nan)
    parts = (k, shape.main), (k, shape.key_tail), (v, shape.value_width), (v, shape.tail)
    if profile.descriptors:
        sources: list[object] = [
            Descriptor(x, x.shape, x.stride(), [1, 1, tile.keys, width]) if width else None for x, width in parts
        ]
    else:
        sources = [x if width else None for x, width in parts]
    spans = spans_for(mask, batch, q.device)
    out = q.new_empty((batch, queries, heads, dim)) if out is None else out
    strides = *row_strides(q), *row_strides(k), *row_strides(v)
    flash(
        (-(-queries * shape.group // tile.rows) * kv_heads * tile.value_parts, batch, 1),
        (q, *sources, out, spans, for_each_row(mask.keys, batch), for_each_row(sinks, heads), key_steps),
        (*strides, queries, keys, *mask.band(queries, keys), int(mask.spans is not None), float(scale)),
        (shape,),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"launch_pdl": True} if shape.early else {}),
    )
    return out


@cache
def _shape(
    kv_heads: int, group: int, dim: int, int8: bool, tile: Tile, profile: Profile, early: bool, only_nan: bool
) -> Shape:
    (main, tail), (_, key_tail) = split_head(dim, False), split_head(dim, int8)
    ahead = tail > 0 and not int8 and profile == Profile("sm_90", descriptors=True)
    widths = dim, main, tail, main + key_tail if int8 else dim, key_tail, main // tile.value_parts
    ways = profile.descriptors, ahead, early, always_masks(profile, dim), only_nan
    return Shape(kv_heads, group, *widths, tile.rows, tile.keys, *ways)


@cache
def _no_spans(device: torch.device) -> Tensor:
    # None would select another compiled variant, and a first padded batch would wait for it.
    return torch.empty(0, dtype=torch.int32, device=device)
