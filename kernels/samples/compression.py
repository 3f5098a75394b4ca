"""Inputs for compressing bfloat16 weights, and for a product with them."""

import torch
from torch import Tensor

from ..formats.compressed import blank_headers
from ..reference.compression import compress, expand
from ..reference.linear import linear
from . import Samples, makers
from .matmul import random_matrix


def _weight() -> Tensor:
    """A whole block and a short one, each with exponents that need the last plane."""
    random, _ = makers(torch.device("cpu"), torch.bfloat16)
    weight = random(3, 4096 + 288)
    weight[0, 300], weight[1, 4100] = 0, 1e9
    return weight


def round_trip(device: torch.device) -> Samples:
    weight = _weight()
    matrix = random_matrix("compressed", weight)
    assert matrix.scales is not None
    yield compress, (weight.view(torch.int32).to(device), blank_headers(len(weight), weight.shape[1], device))
    yield expand, (matrix.values.to(device), matrix.scales.to(device))


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    yield from round_trip(device)
    if dtype == torch.bfloat16:
        (random, blank), matrix = makers(device, dtype), random_matrix("compressed", _weight()[::2].to(device))
        yield linear, (random(1, matrix.columns), matrix, blank(1, matrix.rows))
