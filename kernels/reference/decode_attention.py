"""Attention for one new token a row, over a preallocated cache."""

import torch
from torch import Tensor

from .attention import attend

MAX_SPLITS = 64  # the kernel divides a row's keys among at most this many programs


def scratch_for(rows: int, heads: int, head_dim: int, device: torch.device) -> Tensor:
    """Room for the kernel's partial results. It also serves fewer rows, heads or dims."""
    # Many rows fill the GPU by themselves, and so need few splits each.
    return torch.empty(4 * (rows + MAX_SPLITS) * heads * (head_dim + 2), dtype=torch.float32, device=device)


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
    """q and out (B, H, D); caches (B, Hkv, C, D), finite everywhere. Row b sees the slots below lengths[b]."""
    seen = torch.arange(k_cache.shape[2], device=q.device) < lengths[:, None, None]
    out.copy_(attend(q[:, :, None], k_cache, v_cache, scale, seen, sinks)[:, :, 0])
