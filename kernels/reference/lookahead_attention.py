"""Attention for a few tokens of one sequence that have not entered its cache yet, and may never."""

import torch
from torch import Tensor

from .attention import attend

SPARE_SLOTS = 8  # at the end of a cache. Such tokens wait there, so that they overwrite nothing in a ring


def lookahead_attention(
    q: Tensor,  # (tokens, heads, dim)
    k_cache: Tensor,  # (KV heads, held + SPARE_SLOTS, dim), finite everywhere. Token t lies in slot t % held
    v_cache: Tensor,
    cached: Tensor,  # (1,): how many tokens have entered the cache
    places: Tensor,  # (tokens,), rising: each query's spare slot, and so how far it is past the cached tokens
    scale: float,
    scratch: Tensor,  # of `decode_attention`, for as many rows as there are tokens
    out: Tensor,
) -> None:
    """Each query sees the last `held` tokens up to itself."""
    slot, held = torch.arange(k_cache.shape[1], device=q.device), k_cache.shape[1] - SPARE_SLOTS
    token = torch.where(slot < held, cached - 1 - (cached - 1 - slot) % held, cached + slot - held)
    behind = (cached + places)[:, None] - token
    seen = (token >= 0) & (behind >= 0) & (behind < held)
    out.copy_(attend(q.transpose(0, 1)[None], k_cache[None], v_cache[None], scale, seen[None], None)[0].transpose(0, 1))
