"""A mixture of experts. On a GPU, up to `MOST_CAPTURED_TOKENS` run with no host sync."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats.matrix import Matrix
from .activation import Activation, gated
from .linear import slab_weights

MOST_CAPTURED_TOKENS = 64
LARGEST_BLOCK = 128  # of the pairs that a kernel multiplies by one expert at a time


def route(logits: Tensor, expert_scale: Tensor | None, chosen: Tensor, weights: Tensor) -> None:
    """Choose each token's likeliest experts, the lower index on a tie, and share a weight of 1 among them."""
    best, order = logits.float().sort(dim=1, descending=True, stable=True)
    top_k = chosen.shape[1]
    chosen.copy_(order[:, :top_k])
    shares = best[:, :top_k].softmax(dim=1)
    weights.copy_(shares if expert_scale is None else shares * expert_scale[order[:, :top_k]])


def sorted_room(pairs: int, count: int) -> int:
    """Places for pairs of token and expert once each expert's are padded to whole blocks."""
    return (pairs // LARGEST_BLOCK + count + 1) * LARGEST_BLOCK


def scratch_for(rows: int, top_k: int, gate_up: Matrix, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for the sorted pairs, and for each pair's gate, up, activation and output."""
    places = sorted_room(rows * top_k, gate_up.experts) * 4 // dtype.itemsize
    return torch.zeros(places + rows * top_k * (gate_up.rows * 3 // 2 + gate_up.columns), dtype=dtype, device=device)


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
    def run(inputs: Tensor, some: Tensor) -> Tensor:
        gate, up = (inputs @ _dense(gate_up, some, x.dtype).mT).flatten(0, 1).chunk(2, dim=1)
        hidden = x.new_empty(gate.shape)
        gated(gate, up, activation, hidden)
        return hidden.unflatten(0, inputs.shape[:2]) @ _dense(down, some, x.dtype).mT

    size = gate_up.rows * gate_up.columns
    if x.device.type == "cpu" or len(x) > MOST_CAPTURED_TOKENS:
        outputs = by_expert(x, chosen, size, run)
    else:
        step = max(slab_weights(x.device) // size, 1)
        inputs = x.repeat_interleave(chosen.shape[1], dim=0)[:, None]  # one for each pair of token and expert
        outputs = torch.cat([run(*few) for few in zip(inputs.split(step), chosen.flatten().split(step), strict=True)])
    out.copy_((outputs.view(*chosen.shape, -1) * weights[..., None]).sum(dim=1))


def _dense(stack: Matrix, some: Tensor, dtype: torch.dtype) -> Tensor:
    some = some if stack.slots is None else stack.slots[some]
    if some.device.type == "cpu" and len(some) == 1:  # a slice copies nothing
        return stack[int(some) : int(some) + 1].dense(dtype)
    return stack[some].dense(dtype)


def by_expert(x: Tensor, chosen: Tensor, expert_weights: int, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Each token's outputs (tokens, top_k, width), reading every expert once. It syncs with the host.

    `run` is given inputs (experts, tokens, width) and those experts' indices.
    """
    ranked, pairs = chosen.flatten().sort(stable=True)
    used, counts = ranked.unique_consecutive(return_counts=True)
    starts = counts.cumsum(0) - counts
    # Experts run a few at a time, padded to the busiest of the few, so those of like load go together.
    counts, busiest = counts.sort(descending=True, stable=True)
    used, starts, loads = used[busiest], starts[busiest], counts.tolist()
    spare = len(pairs)  # the row that padding writes to
    outputs = x.new_empty(spare + 1, x.shape[1])
    step = max(2 * slab_weights(x.device) // expert_weights, 1)
    for first in range(0, len(loads), step):
        few = slice(first, first + step)
        places = torch.arange(loads[first], device=pairs.device)
        served = pairs[(starts[few, None] + places).clamp_max(spare - 1)]
        outputs[served.where(places < counts[few, None], spare)] = run(x[served // chosen.shape[1]], used[few])
    return outputs[:spare].view(*chosen.shape, -1)
