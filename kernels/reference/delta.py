"""One token through a gated delta-rule layer (Qwen3.5)."""

import torch
from torch import Tensor
from torch.nn import functional

from .norm import Norm


def conv_step(x: Tensor, weight: Tensor, recent: Tensor, out: Tensor) -> None:
    """Shift x (rows, channels) into recent (rows, channels, taps), convolve, and apply SiLU."""
    recent.copy_(torch.cat([recent[..., 1:], x[..., None]], dim=-1))
    out.copy_(functional.silu((recent.float() * weight).sum(-1).to(x.dtype)))


def delta_step(
    qkv: Tensor,  # (rows, queries + keys + values), contiguous
    gate: Tensor,  # (rows, values), any row stride
    rates: Tensor,  # (rows, write strengths + decays), contiguous
    decay_log: Tensor,  # (value heads,)
    decay_bias: Tensor,
    norm: Norm,
    recurrent: Tensor,  # (rows, value heads, key dim, value dim), fp32
    out: Tensor,  # (rows, value heads * value dim)
) -> None:
    rows, heads, key_dim, value_dim = recurrent.shape
    q, k = qkv[:, : -heads * value_dim].float().view(rows, 2, -1, key_dim).unbind(1)
    q, k = (
        (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(heads // x.shape[1], dim=1)
        for x in (q, k)
    )
    v = qkv[:, -heads * value_dim :].float().view(rows, heads, value_dim)
    strength, decay = rates.chunk(2, dim=-1)

    recurrent.mul_((-decay_log.float().exp() * functional.softplus(decay.float() + decay_bias)).exp()[..., None, None])
    correction = (v - (recurrent * k[..., None]).sum(-2)) * strength.sigmoid()[..., None]
    recurrent.addcmul_(k[..., None], correction[:, :, None])
    recalled = (recurrent * (q * key_dim**-0.5)[..., None]).sum(-2).to(out.dtype)
    out.copy_(norm(recalled).flatten(1) * functional.silu(gate.float()))
