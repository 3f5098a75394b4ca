"""Gated activations."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["silu", "gelu_tanh", "sigmoid"]


def gated(gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
    """out = activation(gate) * up. All are (tokens, width) with any row stride; out may be up."""
    if activation == "gelu_tanh":
        opened = functional.gelu(gate, approximate="tanh")
    else:
        opened = functional.silu(gate) if activation == "silu" else gate.sigmoid()
    torch.mul(opened, up, out=out)
