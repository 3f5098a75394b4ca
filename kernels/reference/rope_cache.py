"""One token's way into attention: QK norm, RoPE and the cache write."""

import torch
from torch import Tensor

from .norm import Norm


def rope_cache(
    q: Tensor,  # (rows, heads, dim), strided
    k: Tensor | None,  # (rows, kv heads, dim), strided; None in a layer that reads another layer's cache
    v: Tensor | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    v_norm: Norm | None,
    cos: Tensor,  # (positions, rotated dims)
    sin: Tensor,
    positions: Tensor,  # (rows,)
    lengths: Tensor,  # (rows,), this token included
    k_cache: Tensor,  # (rows, kv heads, slots, dim), a ring
    v_cache: Tensor,
    q_out: Tensor,
) -> None:
    cos, sin = cos[positions][:, None], sin[positions][:, None]
    q_out.copy_(_rotated(q if q_norm is None else q_norm(q), cos, sin))
    if k is None or v is None:
        return
    slots = ((lengths.long() - 1) % k_cache.shape[2]).view(-1, 1, 1, 1).expand_as(k[:, :, None])
    k_cache.scatter_(2, slots, _rotated(k if k_norm is None else k_norm(k), cos, sin)[:, :, None])
    v_cache.scatter_(2, slots, (v if v_norm is None else v_norm(v))[:, :, None])


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    partner = torch.cat([-x[..., width // 2 : width], x[..., : width // 2]], dim=-1)
    turned = x[..., :width] * cos + partner * sin
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)
