"""The tokens' way into attention: QK norm, RoPE and the write to the KV cache."""

import torch
from torch import Tensor

from .norm import Norm


def rope_cache(
    q: Tensor,  # (tokens, heads, dim), strided
    k: Tensor | None,  # (tokens, kv heads, dim), strided; None in a layer that reads another layer's cache
    v: Tensor | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    v_norm: Norm | None,
    cos: Tensor,  # (positions, rotated dims)
    sin: Tensor,
    axes: Tensor,  # (rotated dims,): which of a token's three positions turns each dim
    positions: Tensor,  # (tokens, 3), strided
    rows: Tensor,  # (tokens,): each token's row of the cache
    slots: Tensor,  # (tokens,): and its slot there
    k_cache: Tensor,  # (rows, kv heads, slots, dim)
    v_cache: Tensor,
    q_out: Tensor,
    kv_out: Tensor | None,  # (tokens, 2, kv heads, dim): the keys and values again, in the order of the tokens
) -> None:
    turns = positions.index_select(1, axes)
    cos, sin = cos.gather(0, turns)[:, None], sin.gather(0, turns)[:, None]
    q_out.copy_(_rotated(q if q_norm is None else q_norm(q), cos, sin))
    if k is None or v is None:
        return
    k, v = _rotated(k if k_norm is None else k_norm(k), cos, sin), v if v_norm is None else v_norm(v)
    k_cache[rows, :, slots], v_cache[rows, :, slots] = k, v
    if kv_out is not None:
        torch.stack([k, v], dim=1, out=kv_out)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    partner = torch.cat([-x[..., width // 2 : width], x[..., : width // 2]], dim=-1)
    turned = x[..., :width] * cos + partner * sin
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)
