"""RMS and layer normalisation, alone and fused with the residual addition."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.norm import Norm
from .launcher import Launcher, take_short_turn
from .rounding import fp8_tokens


def unpack(norm: Norm | None) -> tuple[Tensor | None, float, str]:
    """A norm as kernel arguments."""
    if norm is None:
        return None, 0.0, "skip"
    return norm.weight, norm.eps, "unit" if norm.weight is None else norm.style


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) / WIDTH + eps)


@triton.jit
def load_weight(weight: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, STYLE: tl.constexpr) -> tl.tensor:
    if STYLE == "unit" or STYLE == "skip":
        factor = tl.full(column.shape, 1.0, tl.float32)
    else:
        factor = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    return factor + 1.0 if STYLE == "one_plus" else factor


@triton.jit
def weigh(unit: tl.tensor, factor: tl.tensor, STYLE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Apply a norm's weight to unit-RMS values, rounding where the family does. fp32 in and out."""
    if STYLE == "round_first":
        unit = unit.to(DTYPE).to(tl.float32)
    return (unit * factor).to(DTYPE).to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "adds"])
def _add_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    update_weight: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    steps: tl.tensor,
    tokens: tl.tensor,
    adds: tl.tensor,
    update_eps: tl.tensor,
    eps: tl.tensor,
    UPDATE_STYLE: tl.constexpr,
    STYLE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = hidden.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    place = row * WIDTH + column
    inside = (row < tokens) & (column < WIDTH)
    # Read once a step, the weights are in no cache. So they are loaded before the kernel's turn.
    update_factor = load_weight(update_weight, column, WIDTH, UPDATE_STYLE)
    factor = load_weight(weight, column, WIDTH, STYLE)
    layer_scale = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    take_short_turn(EARLY)
    x = tl.load(hidden + place, mask=inside, other=0.0).to(tl.float32)
    updated = inside & (adds != 0)  # no constant, so that the first caption waits for one variant less
    change = tl.load(update + place, mask=updated, other=0.0).to(tl.float32)
    if UPDATE_STYLE != "skip":
        change *= inverse_rms(change, update_eps, WIDTH)
        change = weigh(change, update_factor, UPDATE_STYLE, DTYPE)
    x = (x + change).to(DTYPE).to(tl.float32)
    if scale is not None:
        x = (x * layer_scale).to(DTYPE).to(tl.float32)
    tl.store(hidden + place, x.to(DTYPE), mask=updated)
    if STYLE == "layer":
        x = tl.where(column < WIDTH, x - tl.sum(x, axis=1, keep_dims=True) / WIDTH, 0.0)
        normed = weigh(x * inverse_rms(x, eps, WIDTH), factor, STYLE, tl.float32)
        normed += tl.load(bias + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    else:
        normed = weigh(x * inverse_rms(x, eps, WIDTH), factor, STYLE, DTYPE)
    if steps is None:
        tl.store(out + place, normed.to(DTYPE), mask=inside)
    else:
        codes, step = fp8_tokens(normed)
        tl.store(out + place, codes, mask=inside)
        tl.store(steps + row, step, mask=row < tokens)


_launch = Launcher(_add_norm)


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> None:
    add_norm(x, None, None, None, norm, out)


def add_norm(
    hidden: Tensor,
    update: Tensor | None,
    update_norm: Norm | None,
    scale: Tensor | None,
    norm: Norm,
    out: Tensor,
    steps: Tensor | None = None,
) -> None:
    """With `steps`, each token goes out as fp8 with a step of its own."""
    tokens, width = hidden.shape
    block = 1 << (width - 1).bit_length()
    rows = max(1, 1024 // block)
    (update_weight, update_eps, update_style), (weight, eps, style) = unpack(update_norm), unpack(norm)
    _launch.early(
        (-(-tokens // rows), 1, 1),
        (hidden, hidden if update is None else update, scale, out, update_weight, weight, norm.bias, steps),
        (tokens, int(update is not None), update_eps, eps),
        (update_style, style, width, rows, block),
        num_warps=8 if block > 1024 else 4,
    )
