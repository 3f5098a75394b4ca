"""A model's linear layers and experts as the matrices that the kernels read, sharing their memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.formats.matrix import Matrix, stored_alike
from ...kernels.formats.torch_matmuls import group_major
from ..transformers_internals import has_plain_experts
from .weights import QuantisedWeight


class UnknownWeights(Exception):
    """The kernels cannot read these weights. The message says why."""


def matrix_of(*linears: nn.Module) -> Matrix:
    """The modules' rows as one matrix, which the modules then point into. Call it again after a move."""
    weights = [_weight_of(module) for module in linears]
    if len({weight.dtype for weight in weights}) > 1:
        raise UnknownWeights("projections that run as one matrix have different types")
    alike = _count_alike(weights)
    below = matrix_of(*linears[alike:]) if linears[alike:] else None
    bias = _joined_bias([getattr(module, "bias", None) for module in linears[:alike]], weights[:alike])
    return replace(_joined(weights[:alike]), bias=bias, below=below)


def join_weights(weights: Sequence[Any]) -> None:
    """Lay weights side by side as `matrix_of` would, which then has nothing to copy."""
    while weights:
        alike = _count_alike(weights)
        _joined(weights[:alike])
        weights = weights[alike:]


def _count_alike(weights: Sequence[Any]) -> int:
    first, *others = map(_as_matrix, weights)
    return 1 + sum(1 for _ in takewhile(partial(stored_alike, first), others))


def _joined(weights: Sequence[Any]) -> Matrix:
    first = weights[0]
    if not isinstance(first, QuantisedWeight):
        return Matrix(_join(weights), first.shape[1])
    values = _join([weight.values for weight in weights])
    scales = _join(
        [weight.scales for weight in weights], group_major if first.format == "int4_tiled" else Tensor.contiguous
    )
    return replace(first.matrix, values=values, scales=scales)


def _as_matrix(weight: Any) -> Matrix:
    return weight.matrix if isinstance(weight, QuantisedWeight) else Matrix(weight, weight.shape[-1])


def table_matrix(weight: Any) -> Matrix | None:
    """An embedding table, unless it is in host memory or stored in some other way than by whole rows."""
    if isinstance(weight, QuantisedWeight):
        return weight.matrix if weight.order is None else None
    return Matrix(weight.detach(), weight.shape[1]) if _is_dense(weight) else None


def expert_matrices(experts: nn.Module) -> tuple[Matrix, Matrix]:
    """The stacks of gate-and-up and of down projections."""
    if not has_plain_experts(experts):
        raise UnknownWeights(f"its experts are a {type(experts).__name__}")
    return _stack(experts.gate_up_proj), _stack(experts.down_proj)


def _stack(weight: Any) -> Matrix:
    if isinstance(weight, QuantisedWeight):
        return weight.matrix
    if not _is_dense(weight):
        raise UnknownWeights("its experts were quantised by another library")
    return Matrix(_join([weight]), weight.shape[-1])


def _weight_of(module: nn.Module) -> Any:
    weight = getattr(module, "weight", None)
    # Routers are modules of their own that hold nothing but the matrix.
    plain = type(module) is nn.Linear or type(module).__module__.startswith("transformers.models.")
    if "forward" in vars(module) or hasattr(module, "quantization_scheme"):
        raise UnknownWeights("another library has changed its linear layers")
    if not plain or not (isinstance(weight, QuantisedWeight) or _is_dense(weight)):
        raise UnknownWeights(f"its linear layers are {type(module).__module__}.{type(module).__name__}")
    return weight


def _is_dense(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in (torch.bfloat16, torch.float16, torch.float32)


def _joined_bias(biases: Sequence[Tensor | None], weights: Sequence[Any]) -> Tensor | None:
    if all(bias is None for bias in biases):
        return None
    parts = [
        torch.zeros(weight.shape[0], dtype=weight.dtype, device=weight.device) if bias is None else bias
        for bias, weight in zip(biases, weights, strict=True)
    ]
    return _join(parts)


def _join(parts: Sequence[Tensor], arrange: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
    first, sizes = parts[0].detach(), [len(part) for part in parts]
    if arrange is Tensor.contiguous and _adjacent(parts):
        return first.as_strided((sum(sizes), *first.shape[1:]), first.stride())
    # A tensor's new memory must be of the same kind, or it fails outside inference mode.
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        joined = arrange(torch.cat(list(parts)))
        for part, view in zip(parts, joined.split(sizes), strict=True):
            part.data = view
    return joined


def _adjacent(parts: Sequence[Tensor]) -> bool:
    storage, address = parts[0].untyped_storage().data_ptr(), parts[0].data_ptr()
    for part in parts:
        if not part.is_contiguous() or (part.untyped_storage().data_ptr(), part.data_ptr()) != (storage, address):
            return False
        address += part.nbytes
    return True
