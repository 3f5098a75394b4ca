"""Rotary position embedding, written as the models write it."""

from typing import Literal

import torch
from torch import Tensor

Pairing = Literal["half", "interleaved"]  # element i turns with i + R/2, or 2i with 2i + 1
Rounding = Literal["once", "each"]  # float32 throughout, or every operation in the input's type


def qk_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing, rounding: Rounding, q_out: Tensor, k_out: Tensor
) -> None:
    """q (T, H, D), k (T, Hkv, D); cos and sin (T, R). The first R dims of a head turn, and the rest are copied."""
    width = cos.shape[-1]
    working = torch.float32 if rounding == "once" else q.dtype
    cos, sin = cos[:, None].to(working), sin[:, None].to(working)
    for source, out in ((q, q_out), (k, k_out)):
        x = source[..., :width].to(working)
        if pairing == "half":
            partner = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
        else:
            partner = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        out[..., :width] = x * cos + partner * sin
        out[..., width:] = source[..., width:]
