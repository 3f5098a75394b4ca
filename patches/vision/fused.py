"""Norms and activations of the vision encoders in fewer launches."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.dispatch import Kernels
from ...kernels.reference.norm import Norm, rms_norm
from ...kernels.samples import makers
from ...kernels.self_check import self_check
from ..override import Attend


def normalised(kernels: Kernels, norm: Norm, x: Tensor) -> Tensor:
    rows = x.contiguous().view(-1, x.shape[-1])
    out = torch.empty_like(rows)
    kernels(rms_norm, rows, norm, out)
    return out.view(x.shape)


def gelu_mlp(first: Any, activation: Any, second: Any, device: torch.device) -> Callable[[Tensor], Tensor] | None:
    """A forward in which the first product applies the GELU itself, where that is the same."""
    plain = type(first) is nn.Linear and type(first.weight) is nn.Parameter and first.bias is not None
    if not (plain and type(activation).__name__.endswith("GELUTanh") and device.type == "cuda"):
        return None
    return partial(_gelu_mlp, first, second) if _fuses_gelu(device, first.weight.dtype) else None


def siglip_forward(module: Any, kernels: Kernels, attend: Attend) -> Callable[..., Any] | None:
    if not hasattr(module, "activation_fn"):
        return None
    return gelu_mlp(module.fc1, module.activation_fn, module.fc2, kernels.device)


def _gelu_mlp(first: nn.Linear, second: nn.Linear, x: Tensor) -> Tensor:
    return second(_fused(x.flatten(0, -2), first.weight, first.bias).unflatten(0, x.shape[:-1]))


def _fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


def _plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


@cache
def _fuses_gelu(device: torch.device, dtype: torch.dtype) -> bool:
    """The operation is private to torch, so it is tried first."""
    random, _ = makers(device, dtype)
    return not self_check(_fused, _plain, random(64, 64) / 8, random(128, 64), random(128))
