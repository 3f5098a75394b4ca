"""`add_norm` with fp8 products. The norm hands its result on as fp8."""

import torch
from torch import Tensor

from ..formats.matrix import Matrix
from ..reference.activation import Activation
from ..reference.norm import Norm
from .linear import room_of
from .norm import add_norm
from .rounded_gemm import in_turns, rounded_product
from .rounding import round_inputs

_FP8, _STEP = torch.float8_e4m3fn, (torch.float32, 1)


def add_norm_linear(
    hidden: Tensor,
    matrix: Matrix,
    update: Tensor,
    update_norm: Norm | None,
    scale: Tensor | None,
    norm: Norm,
    out: Tensor,
) -> None:
    for some, (codes, steps) in in_turns(len(hidden), room_of(hidden, matrix), (_FP8, matrix.columns), _STEP):
        add_norm(hidden[some], update[some], update_norm, scale, norm, codes, steps)
        rounded_product(codes, steps, matrix, None, out[some])


def add_norm_mlp(
    hidden: Tensor,
    gate_up: Matrix,
    update: Tensor,
    update_norm: Norm | None,
    scale: Tensor | None,
    norm: Norm,
    activation: Activation,
    down: Matrix,
    scratch_wide: Tensor,
    scratch: Tensor,
    out: Tensor,
) -> None:
    needs = (_FP8, gate_up.columns), _STEP, (_FP8, down.columns)
    for some, (codes, steps, inner) in in_turns(len(hidden), scratch_wide.view(-1).view(torch.uint8), *needs):
        add_norm(hidden[some], update[some], update_norm, scale, norm, codes, steps)
        rounded_product(codes, steps, gate_up, activation, scratch[some])
        round_inputs(scratch[some], 0, inner, steps)
        rounded_product(inner, steps, down, None, out[some])
