"""Fused norms and gated MLPs for the prefill, in place of the several launches that each takes in transformers."""

from collections.abc import Callable

from torch import Tensor

from ..kernels.dispatch import Kernels
from ..kernels.formats.matrix import Matrix
from ..kernels.reference.activation import Activation
from ..kernels.reference.linear import gated_linear, linear
from ..kernels.reference.norm import Norm, rms_norm

Forward = Callable[[Tensor], Tensor]


def fused_norm(run: Kernels, norm: Norm) -> Forward:
    def forward(x: Tensor) -> Tensor:
        rows = x.contiguous().view(-1, x.shape[-1])
        out = rows.new_empty(rows.shape)
        run(rms_norm, rows, norm, out)
        return out.view(x.shape)

    return forward


def fused_mlp(run: Kernels, gate_up: Matrix, down: Matrix, activation: Activation) -> Forward:
    def forward(x: Tensor) -> Tensor:
        rows = x.contiguous().view(-1, x.shape[-1])
        inner, out = rows.new_empty(len(rows), down.columns), rows.new_empty(rows.shape)
        run(gated_linear, rows, gate_up, activation, rows.new_empty(len(rows), gate_up.rows), inner)
        run(linear, inner, down, out)
        return out.view(x.shape)

    return forward
