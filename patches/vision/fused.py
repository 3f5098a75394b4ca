"""Norms and activations of the vision encoders in fewer launches."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.dispatch import Kernels
from ...kernels.reference.activation import gated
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
    return partial(_gelu_mlp, first, second) if joins_gelu(first, activation, device) else None


def joins_gelu(layer: Any, activation: Any, device: torch.device) -> bool:
    """Whether `gelu_product` may stand for the two."""
    suits = is_plain(layer) and type(activation).__name__.endswith("GELUTanh") and device.type == "cuda"
    return suits and _fuses_gelu(device, layer.weight.dtype)


def aligned_mlp(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    """A forward for a gated MLP whose width, such as Qwen2.5-VL's 3,420, would keep cuBLAS off its fast kernels."""
    layers = module.gate_proj, module.up_proj, module.down_proj
    if not all(map(is_plain, layers)) or kernels.device.type != "cuda" or not layers[0].out_features % 8:
        return None
    return partial(_aligned_mlp, *layers, kernels) if type(module.act_fn).__name__.startswith("SiLU") else None


def _aligned_mlp(gate: nn.Linear, up: nn.Linear, down: nn.Linear, kernels: Kernels, x: Tensor) -> Tensor:
    """The weights are padded anew each time, which takes little time and keeps them in VRAM once."""
    pad, extra = functional.pad, -gate.out_features % 64
    opened, passed = (
        functional.linear(x, pad(layer.weight, (0, 0, 0, extra)), pad(layer.bias, (0, extra))) for layer in (gate, up)
    )
    kernels(gated, opened, passed, "silu", passed)
    return functional.linear(passed, pad(down.weight, (0, extra)), down.bias)


def is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.bias is not None


def siglip_forward(module: Any, kernels: Kernels, attend: Attend) -> Callable[..., Any] | None:
    if not hasattr(module, "activation_fn"):
        return None
    return gelu_mlp(module.fc1, module.activation_fn, module.fc2, kernels.device)


def _gelu_mlp(first: nn.Linear, second: nn.Linear, x: Tensor) -> Tensor:
    return second(gelu_product(first.weight, first.bias, x.flatten(0, -2)).unflatten(0, x.shape[:-1]))


def gelu_product(weight: Tensor, bias: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=True, out=out)


def _plain(weight: Tensor, bias: Tensor, x: Tensor, scratch: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


@cache
def _fuses_gelu(device: torch.device, dtype: torch.dtype) -> bool:
    """The operation is private to torch, so it is tried first."""
    random, _ = makers(device, dtype)
    return not self_check(gelu_product, _plain, random(128, 64), random(128), random(64, 64) / 8, random(64, 128))
