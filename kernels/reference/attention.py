"""Attention over many queries, and the description of what each query sees."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ..profiles.attention_tiles import Profile

_SCORES_AT_ONCE = 2**26


@dataclass(frozen=True)
class Mask:
    """Make one for a forward pass and hand it to every layer: what is derived from it is kept in it."""

    causal: Literal["none", "top_left", "bottom_right"] = "none"
    # Includes the query's own position. Without `causal` it reaches as far ahead as behind.
    window: int | None = None
    # (B, Q, 2) int32: each query's first key and one past its last. Replaces `causal` and `window`.
    spans: Tensor | None = None
    # (B, K) bool: the keys that anyone may see.
    keys: Tensor | None = None
    derived: dict[Hashable, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """The span of query 0 under `causal` and `window`, unclipped. Query i's lies i further on."""
        own = keys - queries if self.causal == "bottom_right" else 0
        reach = queries + keys if self.window is None else min(self.window, queries + keys)
        return own + 1 - reach, own + (reach if self.causal == "none" else 1)

    def visible(self, rows: Tensor, queries: int, keys: int) -> Tensor:
        """(B or 1, len(rows), K) bool: the keys that the queries numbered in `rows` see."""
        if self.spans is None:
            first, stop = (rows[None] + edge for edge in self.band(queries, keys))
        else:
            first, stop = self.spans[:, rows].unbind(-1)
        columns = torch.arange(keys, device=rows.device)
        seen = (columns >= first[..., None]) & (columns < stop[..., None])
        return seen if self.keys is None else seen & self.keys[:, None]


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """(B, H, Q, D) in float32 or better, given `seen` (B or 1, Q, K). A query that sees nothing gives zeros."""
    wide = torch.promote_types(q.dtype, torch.float32)
    batch, heads, queries, dim = q.shape
    # The query heads of a KV head become more rows, so that K and V are not repeated.
    grouped = (batch, k.shape[1], -1)
    scores = (q.to(wide).reshape(*grouped, dim) * scale) @ k.to(wide).mT
    scores = scores.view(batch, heads, queries, -1).where(seen[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).view(1, heads, 1, 1).expand(batch, heads, queries, 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]].where(seen[:, None], 0)
    return (weights.reshape(*grouped, k.shape[2]) @ v.to(wide)).view(q.shape)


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
    """q (B, H, Q, D), k and v (B, Hkv, K, D), sinks (H,) -> (B, Q, H, D), in a contiguous `out` if given.

    Only the kernels read `profile`.
    """
    batch, heads, queries, dim = q.shape
    keys = k.shape[2]
    out = q.new_empty(batch, queries, heads, dim) if out is None else out
    step = max(1, _SCORES_AT_ONCE // (batch * heads * keys))
    for start in range(0, queries, step):
        rows = torch.arange(start, min(start + step, queries), device=q.device)
        part = attend(q[:, :, start : start + step], k, v, scale, mask.visible(rows, queries, keys), sinks)
        out[:, start : start + step] = part.transpose(1, 2)
    return out
