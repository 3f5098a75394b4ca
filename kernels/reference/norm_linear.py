"""`add_norm` together with the fp8 products that read its result, which then need not be stored in 16 bits."""

from torch import Tensor

from ..formats.matrix import Matrix
from .activation import Activation
from .linear import gated_linear, linear, rounds
from .norm import Norm, add_norm


def fuses(hidden: Tensor, matrix: Matrix) -> bool:
    """Whether these operations take the matrix."""
    if not (matrix.rounds_inputs and matrix.format.startswith("fp8") and rounds(hidden, matrix)):
        return False
    return matrix.below is None and matrix.order is None and not matrix.on_host


def add_norm_linear(
    hidden: Tensor,
    matrix: Matrix,
    update: Tensor,
    update_norm: Norm | None,
    scale: Tensor | None,
    norm: Norm,
    out: Tensor,
) -> None:
    add_norm(hidden, update, update_norm, scale, norm, normed := hidden.new_empty(hidden.shape))
    linear(normed, matrix, out)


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
    """The two scratches are as wide as `gate_up`'s results and `down`'s inputs. `out` may be `update`."""
    add_norm(hidden, update, update_norm, scale, norm, normed := hidden.new_empty(hidden.shape))
    gated_linear(normed, gate_up, activation, scratch_wide, scratch)
    linear(scratch, down, out)
