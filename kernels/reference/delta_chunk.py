"""A run of one sequence's tokens through a gated delta-rule layer (Qwen3.5)."""

import torch
from torch import Tensor
from torch.nn import functional

from .delta import operands
from .norm import Norm

_BLOCK = 64


def conv_chunk(x: Tensor, weight: Tensor, recent: Tensor, out: Tensor) -> None:
    """`conv_step` for each token of x (tokens, channels) in turn. recent is (channels, taps)."""
    inputs = torch.cat([recent.T, x])
    recent.copy_(inputs[-recent.shape[1] :].T)
    total = torch.zeros_like(x, dtype=torch.float32)
    for tap, factor in enumerate(weight.float().T, 1):
        total.addcmul_(inputs[tap : tap + len(x)], factor)
    out.copy_(functional.silu(total.to(x.dtype)))


def delta_chunk(
    qkv: Tensor,
    gate: Tensor,
    rates: Tensor,
    decay_log: Tensor,
    decay_bias: Tensor,
    norm: Norm,
    recurrent: Tensor,  # (value heads, key dim, value dim), fp32
    out: Tensor,
) -> None:
    """`delta_step` for each token in turn. Within a block, the corrections solve one triangular system."""
    each = operands(qkv, rates, decay_log, decay_bias, recurrent.shape)
    recalled = []
    for q, k, v, strength, decay in zip(*(x.transpose(0, 1).split(_BLOCK, dim=1) for x in each), strict=True):
        elapsed = decay.cumsum(dim=1)[..., None]  # (heads, tokens, 1)
        between = (elapsed - elapsed.mT).clamp(max=0).exp().tril()
        overlap = k @ k.mT * between * strength[..., None]
        wanted = (v - k @ recurrent * elapsed.exp()) * strength[..., None]
        corrections = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
        recalled.append(q @ recurrent * elapsed.exp() + (q @ k.mT * between) @ corrections)
        recurrent.mul_(elapsed[:, -1:].exp()).baddbmm_((k * (elapsed[:, -1:] - elapsed).exp()).mT, corrections)
    heads = torch.cat(recalled, dim=1).transpose(0, 1).to(out.dtype)
    out.copy_(norm(heads).flatten(1) * functional.silu(gate.float()))
