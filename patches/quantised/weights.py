"""What stands in a module for a weight that is quantised, or that stays in host memory.

The modules keep their classes and their forwards: torch hands `linear` and `embedding` to the stand-in.
Any other arithmetic on it raises, so a model that uses a weight in another way is never silently wrong.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import FoveaError
from ...kernels.dispatch import Kernels
from ...kernels.formats.matrix import Matrix
from ...kernels.profiles.gpu import describe
from ...kernels.profiles.matmul_tiles import has_units_for
from ...kernels.reference.experts import by_expert
from ...kernels.reference.linear import embedding, linear, unpack


class QuantisedWeight(nn.Module):
    values: Tensor
    scales: Tensor
    order: Tensor | None
    on_host = False

    def __init__(self, matrix: Matrix, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        assert matrix.scales is not None
        # A view would keep its first memory alive after it has been joined to its neighbours.
        self.register_buffer("values", matrix.values.detach())
        self.register_buffer("scales", matrix.scales.detach())
        self.register_buffer("order", matrix.order)
        self.shape = torch.Size((*matrix.values.shape[:-1], matrix.columns))
        self.format = matrix.format
        self.dtype = dtype
        self.kernels = kernels
        self.rounds_inputs = kernels.missing is None and has_units_for(self.format, describe(kernels.device))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def matrix(self) -> Matrix:
        return self.with_bias(None)

    def with_bias(self, bias: Tensor | None) -> Matrix:
        stored = self.values, self.shape[-1], self.scales, bias, self.format, self.order
        return Matrix(*stored, rounds_inputs=self.rounds_inputs, workspace=self.kernels.workspace, on_host=self.on_host)

    def __getitem__(self, index: Any) -> Tensor:
        """Dense rows. Gemma 4 reads its padding token's embedding in this way."""
        rows, *rest = index if isinstance(index, tuple) else (index,)
        if isinstance(rows, Tensor) and rows.is_cuda and self.kernels.missing is None and self.order is None:
            out = torch.empty(*rows.shape, self.shape[1], dtype=self.dtype, device=rows.device)
            self.kernels(embedding, rows.reshape(-1).contiguous(), self.matrix, out.view(-1, self.shape[1]))
            return out[(..., *rest)] if rest else out
        return self.matrix[rows].dense(self.dtype)[(..., *rest)]

    def experts(self, chosen: Tensor) -> Tensor:
        """The dense form of some of a stack's matrices."""
        out = torch.empty(len(chosen), *self.shape[1:], dtype=self.dtype, device=self.device)
        values, scales = (self._rows_of(part, chosen) for part in (self.values, self.scales))
        self.kernels(unpack, out.flatten(0, 1), values, scales, self.format)
        return out

    def _rows_of(self, stack: Tensor, chosen: Tensor) -> Tensor:
        return stack[chosen].flatten(0, 1)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        matrix = self.with_bias(bias)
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
            f"This model hands a weight to `{function.__name__}`, which quantised weights do not support. "
            "Set precision to bf16, fp16 or fp32."
        )


class HostWeight(QuantisedWeight):
    """Its values and scales are fetched from pinned host memory for each product. Moving the model leaves them."""

    on_host = True

    def __init__(self, matrix: Matrix, dtype: torch.dtype, kernels: Kernels) -> None:
        """The loader moves them there, once they have been joined to their neighbours."""
        super().__init__(matrix, dtype, kernels)
        parts = self.values, self.scales
        del self.values, self.scales  # as buffers
        self.values, self.scales = parts

    @property
    def device(self) -> torch.device:
        return self.kernels.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def _rows_of(self, stack: Tensor, chosen: Tensor) -> Tensor:
        return torch.cat([stack[expert].to(self.device, non_blocking=True) for expert in chosen.tolist()])


class HostTable:
    """An embedding table in host memory that answers on the device of its indices. Moving the model leaves it."""

    def __init__(self, table: Tensor | QuantisedWeight) -> None:
        self.table = table
        self.dtype = table.dtype
        self.shape = table.shape
        self.nbytes = table.nbytes if isinstance(table, Tensor) else sum(part.nbytes for part in table.buffers())

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not functional.embedding:
            return NotImplemented
        indices, weight = args[:2]
        return weight.table[indices.cpu()].to(indices.device)


class QuantisedExperts:
    """The forward of a transformers experts module with a quantised stack."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.proxy(module)  # a cycle would keep the weights in VRAM until the next collection

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        stacks = self.module.gate_up_proj, self.module.down_proj

        def run(x: Tensor, experts: Tensor) -> Tensor:
            gate_up, down = (s.experts(experts) if isinstance(s, QuantisedWeight) else s[experts] for s in stacks)
            gate, up = (x @ gate_up.mT).chunk(2, dim=-1)
            return (self.module.act_fn(gate) * up) @ down.mT

        outputs = by_expert(hidden_states, top_k_index, stacks[0].shape[1:].numel(), run)
        return (top_k_weights.to(outputs.dtype)[:, None] @ outputs)[:, 0]
