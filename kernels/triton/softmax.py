"""The running softmax that the attention kernels share. Scores are in base 2."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Where a row's largest score starts. It is finite, so that a wholly hidden tile gives zeros and not NaN.
FLOOR = tl.constexpr(-1e30)


@triton.jit
def absorb(
    scores: tl.tensor, scale: tl.tensor, top: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in a tile of unscaled scores, with a positive scale for each row.

    Gives the tile's weights, the factor by which earlier sums shrink, and the new `top` and `total`.
    """
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale[:, None] - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    return weights, shrink, new_top, total * shrink + tl.sum(weights, 1)


@triton.jit
def normaliser(top: tl.tensor, total: tl.tensor, sinks: tl.tensor | None, head: tl.tensor) -> tl.tensor:
    """What turns a row's weighted sum into its answer; zero for a row that saw nothing."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - top)
    return tl.where(total == 0, 0.0, 1 / total)
