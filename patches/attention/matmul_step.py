"""The fast decoder's attention where Triton is missing: two matrix products.

Given a mask and one query, SDPA has a single thread block walk each head's whole cache, and leaves the GPU idle.
"""

import torch
from torch import Tensor

from .contract import AttentionCall

NAME = "torch_matmul"


def suits(call: AttentionCall) -> bool:
    """Only here does torch give fp32 scores from half-precision operands without a copy of the cache."""
    return call.gpu.sm >= 80 and call.dtype != torch.float32


def matmul_step(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, scale: float, *rest: Tensor) -> None:
    sinks, _, out = rest
    assert sinks is None
    rows, kv_heads, slots, dim = k_cache.shape
    scores = torch.bmm(q.reshape(rows * kv_heads, -1, dim), k_cache.flatten(0, 1).mT, out_dtype=torch.float32)
    unseen = torch.arange(slots, dtype=lengths.dtype, device=q.device) >= lengths[:, None, None]
    scores.view(rows, -1, slots).mul_(scale).masked_fill_(unseen, -torch.inf)
    torch.bmm(scores.softmax(-1).to(q.dtype), v_cache.flatten(0, 1), out=out.view(rows * kv_heads, -1, dim))
