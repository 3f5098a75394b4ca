"""Small inputs for every kernel, so that it can be checked without a model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Samples = Iterator[tuple[Callable[..., None], tuple[Any, ...]]]  # operations, each with its arguments


def makers(device: torch.device, dtype: torch.dtype) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Of seeded Gaussians, and of outputs filled with NaN."""
    generator = torch.Generator().manual_seed(0)
    return (
        lambda *shape: torch.randn(shape, generator=generator).to(device, dtype),
        lambda *shape: torch.full(shape, torch.nan, device=device, dtype=dtype),
    )
