"""Checks of compressed bfloat16 weights, for the reference implementation, the interpreter and real GPUs alike."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fovea_vlm.kernels.formats.compressed import blank_headers, plain_weights
from fovea_vlm.kernels.samples import makers
from fovea_vlm.kernels.samples.matmul import random_matrix

from .matmul_cases import Kind, operations_of


def _spread_weight(device: torch.device, rows: int, columns: int) -> Tensor:
    """Gaussian, with a few zeros, and an outlier that puts its whole block's other weights in the last plane."""
    random, _ = makers(device, torch.bfloat16)
    weight = random(rows, columns) * columns**-0.5
    weight[:, 7::1500], weight[1] = 0, weight[1] / 2**17
    weight[1, 0] = 2.0**-6
    return weight


def check_round_trip(kind: Kind, device: torch.device, *, rows: int, columns: int) -> None:
    """Half the rows are any bits at all: NaN, infinity and subnormal numbers too."""
    operations, generator = operations_of(kind, "compression"), torch.Generator().manual_seed(0)
    original = _spread_weight(device, rows, columns).view(torch.int32)
    original[::2] = torch.randint(-(2**31), 2**31, original[::2].shape, generator=generator).int().to(device)
    words, headers = original.clone(), blank_headers(rows, columns, device)
    operations.compress(words[: rows // 2], headers[: rows // 2])  # as if interrupted
    operations.compress(words, headers)
    assert not torch.equal(words, original) and torch.equal(plain_weights(words, headers).view(torch.int32), original)
    operations.expand(words[: rows // 3], headers[: rows // 3])
    operations.expand(words, headers)
    assert torch.equal(words, original) and not headers.any()


def check_products(device: torch.device, *, rows: int, columns: int) -> None:
    """Each result by itself against float64 on the plain weights, so that no small row hides behind the others."""
    gemv, thin = operations_of("triton", "gemv"), operations_of("triton", "thin_gemm")
    (random, blank), weight = makers(device, torch.bfloat16), _spread_weight(device, rows, columns)
    x, bias = random(rows + 5, columns)[rows:], random(rows) * weight.norm(dim=1)
    x[:, 0] = 0  # or the outlier would be all of its row's sum
    bias[1] = 0
    matrix, expected = replace(random_matrix("compressed", weight), bias=bias), x.double() @ weight.double().T + bias
    gemv.gemv(x[:1], matrix, None, None, one := blank(1, rows))
    thin.thin_gemm(x, matrix, None, few := blank(5, rows))
    gemv.gemv(x[:1], matrix, "silu", None, gated := blank(1, rows // 2))
    allowed = 2**-8 * expected.abs() + 1e-4 * weight[:, 1:].double().norm(dim=1)
    assert ((few - expected).abs() <= allowed).all() and ((one - expected[:1]).abs() <= allowed[:1]).all()
    gate, up = one.chunk(2, dim=1)
    torch.testing.assert_close(gated, functional.silu(gate) * up, rtol=2**-6, atol=1e-9)
