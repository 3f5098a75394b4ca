"""x times a matrix's transpose, for a contiguous x (tokens, columns), into out (tokens, rows)."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..formats import torch_matmuls
from ..formats.layouts import Format
from ..formats.matrix import Matrix
from ..formats.packing import to_fp8, to_int8
from .activation import Activation, gated

FEW_TOKENS = 128  # up to here reading the weights takes the time
BATCH_TOKENS = 3072  # more than a chunk of one prompt has
_FEW_FOR_FP8 = 64  # one tile of the GEMM. A second would convert every weight again
# The columns of a token that share a scale when it is rounded; 0 for all of them.
INPUT_GROUPS: dict[Format, int] = {"fp8": 0, "fp8_block": 0, "int8": 128}


def slab_weights(device: torch.device) -> int:
    """How many weights to unpack at a time: few enough for a CPU's cache, or for a small GPU's spare memory."""
    return 1 << 20 if device.type == "cpu" else 1 << 25


def rounds(x: Tensor, matrix: Matrix) -> bool:
    return matrix.rounds_inputs and len(x) > (_FEW_FOR_FP8 if matrix.format == "fp8" else FEW_TOKENS)


def linear(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    if matrix.below is not None:
        for rows, part in matrix.parts():
            linear(x, part, out[:, rows])
    elif matrix.on_host:
        linear(x, matrix.fetched(x.device), out)
    elif matrix.order is not None:
        linear(x.index_select(1, matrix.order), replace(matrix, order=None), out)
    elif matrix.bits is None:
        if matrix.bias is None:
            torch.mm(x, matrix.values.T, out=out)
        else:
            torch.addmm(matrix.bias, x, matrix.values.T, out=out)
    elif torch_matmuls.takes(x, matrix):
        result = torch_matmuls.product(x, matrix)
        out.copy_(result if matrix.bias is None else result + matrix.bias)
    else:
        inputs = rounded_inputs(x, matrix.format) if rounds(x, matrix) else x
        # Only a self-check unpacks compressed weights, in mid-answer, where little memory may be left.
        for rows, slab in matrix.slabs(slab_weights(x.device) // (8 if matrix.format == "compressed" else 1)):
            out[:, rows] = functional.linear(inputs, slab.dense(x.dtype), slab.bias)


def rounded_inputs(x: Tensor, format: Format) -> Tensor:
    """x as the 8-bit units see it, with a scale for each token, or for each group of its columns."""
    group = INPUT_GROUPS[format] or x.shape[1]
    groups = functional.pad(x.float(), (0, -x.shape[1] % group)).view(-1, group)
    values, scales = (to_int8 if format == "int8" else to_fp8)(groups)
    rounded = Matrix(values, group, scales, format="int8" if format == "int8" else "fp8").dense(x.dtype)
    return rounded.view(len(x), -1)[:, : x.shape[1]]


def gated_linear(x: Tensor, matrix: Matrix, activation: Activation, scratch: Tensor, out: Tensor) -> None:
    """out = activation(gate) * up, where the matrix holds the gate's rows and then the up projection's."""
    linear(x, matrix, scratch)
    gate, up = scratch.chunk(2, dim=1)
    gated(gate, up, activation, out)


def batch_gated_linear(x: Tensor, matrix: Matrix, activation: Activation, scratch: Tensor, out: Tensor) -> None:
    """The same for several prompts at once. It has a kernel that no single caption should wait for to compile."""
    gated_linear(x, matrix, activation, scratch, out)


def unpack(out: Tensor, values: Tensor, scales: Tensor, format: Format) -> None:
    """Write the dense form of a quantised (rows, columns) matrix, for products with many tokens."""
    for rows, slab in Matrix(values, out.shape[1], scales, format=format).slabs(slab_weights(out.device)):
        out[rows] = slab.dense(out.dtype)


def embedding(ids: Tensor, matrix: Matrix, out: Tensor) -> None:
    out.copy_(matrix[ids].dense(out.dtype))
