"""RMS and layer normalisation, alone and fused with the residual addition."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

# Families differ in where they round: before the weight, after it, or after multiplying by 1 + weight.
# The vision encoders' layer norm also centres, and adds a bias.
Style = Literal["round_first", "round_last", "one_plus", "layer"]


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor | None
    eps: float
    style: Style
    bias: Tensor | None = None

    @property
    def variant(self) -> Hashable:
        return self.weight is None, self.style

    def __call__(self, x: Tensor) -> Tensor:
        if self.style == "layer":
            return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        if self.weight is None or self.style == "round_first":
            unit = functional.rms_norm(x, x.shape[-1:], None, self.eps)
            return unit if self.weight is None else unit * self.weight
        weight = self.weight.float() + 1 if self.style == "one_plus" else self.weight
        return (functional.rms_norm(x.float(), x.shape[-1:], None, self.eps) * weight).to(x.dtype)


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> None:
    """x and out are (tokens, width), contiguous."""
    out.copy_(norm(x))


def add_norm(
    hidden: Tensor, update: Tensor, update_norm: Norm | None, scale: Tensor | None, norm: Norm, out: Tensor
) -> None:
    """hidden = (hidden + update_norm(update)) * scale, then out = norm(hidden)."""
    torch.add(hidden, update if update_norm is None else update_norm(update), out=hidden)
    if scale is not None:
        hidden.mul_(scale)
    out.copy_(norm(hidden))
