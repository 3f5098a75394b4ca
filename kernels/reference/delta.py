"""One token through a gated delta-rule layer (Qwen3.5)."""

import torch
from torch import Tensor
from torch.nn import functional

from .norm import Norm


def conv_step(x: Tensor, weight: Tensor, recent: Tensor, live: Tensor, out: Tensor) -> None:
    """Shift x (rows, channels) into the live rows of recent (rows, channels, taps), convolve, and apply SiLU."""
    shifted = torch.cat([recent[..., 1:], x[..., None]], dim=-1)
    torch.where(live[:, None, None] > 0, shifted, recent, out=recent)
    out.copy_(functional.silu((shifted.float() * weight).sum(-1).to(x.dtype)))


def delta_step(
    qkv: Tensor,  # (rows, queries + keys + values), contiguous
    gate: Tensor,  # (rows, values), any row stride
    rates: Tensor,  # (rows, write strengths + decays), contiguous
    decay_log: Tensor,  # (value heads,)
    decay_bias: Tensor,
    norm: Norm,
    recurrent: Tensor,  # (rows, value heads, key dim, value dim), fp32
    live: Tensor,  # (rows,): the state of a row with 0 stays as it is
    out: Tensor,  # (rows, value heads * value dim)
) -> None:
    q, k, v, strength, decay = operands(qkv, rates, decay_log, decay_bias, recurrent.shape[1:])
    is_live = live[:, None] > 0
    recurrent.mul_(decay.where(is_live, 0).exp()[..., None, None])
    correction = (v - (recurrent * k[..., None]).sum(-2)) * strength.where(is_live, 0)[..., None]
    recurrent.addcmul_(k[..., None], correction[:, :, None])
    recalled = (recurrent * q[..., None]).sum(-2).to(out.dtype)
    out.copy_(norm(recalled).flatten(1) * functional.silu(gate.float()))


def operands(qkv: Tensor, rates: Tensor, decay_log: Tensor, decay_bias: Tensor, shape: torch.Size) -> list[Tensor]:
    """In fp32, for each token and value head: query, key, value, write strength, and the logarithm of the decay."""
    heads, key_dim, value_dim = shape
    q, k = qkv[:, : -heads * value_dim].float().view(len(qkv), 2, -1, key_dim).unbind(1)
    q, k = (
        (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(heads // x.shape[1], dim=1)
        for x in (q, k)
    )
    v = qkv[:, -heads * value_dim :].float().view(len(qkv), heads, value_dim)
    strength, rate = rates.chunk(2, dim=-1)
    decay = -decay_log.float().exp() * functional.softplus(rate.float() + decay_bias)
    return [q * key_dim**-0.5, k, v, strength.sigmoid().float(), decay]
