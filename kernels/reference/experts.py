"""A mixture of experts for a few tokens, with no host sync."""

import torch
from torch import Tensor

from ..formats.matrix import Matrix
from .activation import Activation, gated
from .linear import slab_weights


def route(logits: Tensor, expert_scale: Tensor | None, chosen: Tensor, weights: Tensor) -> None:
    """Choose each token's likeliest experts, the lower index on a tie, and share a weight of 1 among them."""
    best, order = logits.float().sort(dim=1, descending=True, stable=True)
    top_k = chosen.shape[1]
    chosen.copy_(order[:, :top_k])
    shares = best[:, :top_k].softmax(dim=1)
    weights.copy_(shares if expert_scale is None else shares * expert_scale[order[:, :top_k]])


def scratch_for(rows: int, top_k: int, gate_up: Matrix, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for each chosen expert's gate, up, activation and output."""
    return torch.zeros(rows * top_k * (gate_up.rows * 3 // 2 + gate_up.columns), dtype=dtype, device=device)


def experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    chosen: Tensor,
    weights: Tensor,
    activation: Activation,
    scratch: Tensor,
    out: Tensor,
) -> None:
    inputs = x.repeat_interleave(chosen.shape[1], dim=0)  # one row for each pair of token and expert
    gate, up = _each_times_its_expert(inputs, gate_up, chosen.flatten()).chunk(2, dim=1)
    hidden = x.new_empty(gate.shape)
    gated(gate, up, activation, hidden)
    outputs = _each_times_its_expert(hidden, down, chosen.flatten())
    out.copy_((outputs.view(*chosen.shape, -1) * weights[..., None]).sum(dim=1))


def _each_times_its_expert(x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
    out = x.new_empty(len(x), 1, stack.rows)
    step = max(slab_weights(x.device) // (stack.rows * stack.columns), 1)
    for start in range(0, len(x), step):
        pairs = slice(start, start + step)
        torch.bmm(x[pairs, None], stack[chosen[pairs]].dense(x.dtype).mT, out=out[pairs])
    return out[:, 0]
