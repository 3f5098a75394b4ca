"""x times a matrix's transpose, for x (tokens, columns) and out (tokens, rows), both contiguous."""

import torch
from torch import Tensor
from torch.nn import functional

from ..formats import torch_matmuls
from ..formats.matrix import Format, Matrix
from .activation import Activation, gated


def slab_weights(device: torch.device) -> int:
    """How many weights to unpack at a time: few enough for a CPU's cache, or for a small GPU's spare memory."""
    return 1 << 20 if device.type == "cpu" else 1 << 25


def linear(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    if matrix.bits is None:
        if matrix.bias is None:
            torch.mm(x, matrix.values.T, out=out)
        else:
            torch.addmm(matrix.bias, x, matrix.values.T, out=out)
    elif torch_matmuls.takes(x, matrix):
        result = torch_matmuls.product(x, matrix)
        out.copy_(result if matrix.bias is None else result + matrix.bias)
    else:
        for rows, slab in matrix.slabs(slab_weights(x.device)):
            out[:, rows] = functional.linear(x, slab.dense(x.dtype), slab.bias)


def gated_linear(x: Tensor, matrix: Matrix, activation: Activation, scratch: Tensor, out: Tensor) -> None:
    """out = activation(gate) * up, where the matrix holds the gate's rows and then the up projection's."""
    linear(x, matrix, scratch)
    gate, up = scratch.chunk(2, dim=1)
    gated(gate, up, activation, out)


def unpack(out: Tensor, values: Tensor, scales: Tensor, format: Format) -> None:
    """Write the dense form of a quantised (rows, columns) matrix, for products with many tokens."""
    for rows, slab in Matrix(values, out.shape[1], scales, format=format).slabs(slab_weights(out.device)):
        out[rows] = slab.dense(out.dtype)
