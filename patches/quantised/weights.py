"""What stands in a module for a weight that is quantised, or that stays in host memory.

The modules keep their classes and their forwards: torch hands `linear` and `embedding` to the stand-in.
Any other arithmetic on it raises, so a model that uses a weight in another way is never silently wrong.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import FoveaError
from ...kernels.dispatch import Kernels
from ...kernels.formats.matrix import Matrix
from ...kernels.reference.linear import linear, slab_weights, unpack


class QuantisedWeight(nn.Module):
    values: Tensor
    scales: Tensor

    def __init__(self, matrix: Matrix, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        assert matrix.scales is not None
        # A view would keep its first memory alive after it has been joined to its neighbours.
        self.register_buffer("values", matrix.values.detach())
        self.register_buffer("scales", matrix.scales.detach())
        self.shape = torch.Size((*matrix.values.shape[:-1], matrix.columns))
        self.format = matrix.format
        self.dtype = dtype
        self.kernels = kernels

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.values, self.shape[-1], self.scales, format=self.format)

    def __getitem__(self, index: Any) -> Tensor:
        """Dense rows. Gemma 4 reads its padding token's embedding in this way."""
        rows, *rest = index if isinstance(index, tuple) else (index,)
        return self.matrix[rows].dense(self.dtype)[(..., *rest)]

    def experts(self, chosen: Tensor) -> Tensor:
        """The dense form of some of a stack's matrices."""
        out = torch.empty(len(chosen), *self.shape[1:], dtype=self.dtype, device=self.device)
        values, scales = self.values[chosen].flatten(0, 1), self.scales[chosen].flatten(0, 1)
        self.kernels(unpack, out.flatten(0, 1), values, scales, self.format)
        return out

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        matrix = Matrix(self.values, self.shape[1], self.scales, bias, self.format)
        tokens = x.shape[:-1].numel()
        out = x.new_empty(*x.shape[:-1], matrix.rows)
        self.kernels(linear, x.reshape(tokens, -1).contiguous(), matrix, out.view(tokens, -1))
        return out

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.embedding:
            return args[1][args[0]]
        if function is functional.linear:
            return args[1]._linear(args[0], args[2] if len(args) > 2 else (kwargs or {}).get("bias"))
        raise FoveaError(
            f"This model hands a weight to `{function.__name__}`, which int8 and int4 do not support. "
            "Set precision to bf16, fp16 or fp32."
        )


class HostTable:
    """An embedding table in host memory that answers on the device of its indices. Moving the model leaves it."""

    def __init__(self, table: Tensor | QuantisedWeight) -> None:
        self.table = table
        self.dtype = table.dtype
        self.shape = table.shape

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not functional.embedding:
            return NotImplemented
        indices, weight = args[:2]
        return weight.table[indices.cpu()].to(indices.device)


class QuantisedExperts:
    """The forward of a transformers experts module whose two stacks are quantised."""

    def __init__(self, gate_up: QuantisedWeight, down: QuantisedWeight, activation: Callable[[Tensor], Tensor]) -> None:
        self.gate_up, self.down, self.activation = gate_up, down, activation

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        top_k = top_k_index.shape[1]
        experts, pairs = top_k_index.flatten().sort(stable=True)
        used, counts = experts.unique_consecutive(return_counts=True)
        starts = counts.cumsum(0) - counts
        # Experts run a few at a time, padded to the busiest of the few, so those of like load go together.
        counts, busiest = counts.sort(descending=True)
        used, starts, loads = used[busiest], starts[busiest], counts.tolist()
        spare = len(pairs)  # the row that padding writes to
        outputs = hidden_states.new_empty(spare + 1, hidden_states.shape[1])
        step = max(2 * slab_weights(hidden_states.device) // self.gate_up.shape[1:].numel(), 1)
        for first in range(0, len(loads), step):
            few = slice(first, first + step)
            places = torch.arange(loads[first], device=pairs.device)
            served = pairs[(starts[few, None] + places).clamp_max(spare - 1)]
            gate_up = self.gate_up.experts(used[few])
            gate, up = (hidden_states[served // top_k] @ gate_up.mT).chunk(2, dim=-1)
            down = self.down.experts(used[few])
            outputs[served.where(places < counts[few, None], spare)] = (self.activation(gate) * up) @ down.mT
        shares = top_k_weights.to(outputs.dtype)[:, None]
        return (shares @ outputs[:spare].view(*top_k_index.shape, -1))[:, 0]
