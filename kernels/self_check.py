"""The one way in which a kernel is tried before its first use: against its reference implementation."""

from collections.abc import Callable
from typing import Any

import torch

from .profiles.gpu import is_out_of_memory

# Relative to the result's norm. Half types differ from the reference by a few roundings.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def self_check(
    kernel: Callable[..., Any], reference: Callable[..., Any], *arguments: Any, tolerance: float | None = None
) -> str | None:
    """Run both on copies of the arguments, and say how their results or those copies differ, or what was raised.

    Arguments whose names begin with `scratch` are workspace, and are not compared.
    """
    try:
        expected, actual = [[_copy(value) for value in arguments] for _ in range(2)]
        expected, actual = [reference(*expected), *expected], [kernel(*actual), *actual]
        for name, want, got in zip(("result", *reference.__code__.co_varnames), expected, actual, strict=False):
            if isinstance(want, torch.Tensor) and not name.startswith("scratch"):
                error = _error(want, got)
                if not error <= (TOLERANCE.get(want.dtype, 0) if tolerance is None else tolerance):
                    return f"its `{name}` differs: it is {error:.1%} away from plain torch's"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {error}"
    return None


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # Strides select the compiled variant, so the copy keeps them.
    span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    copy = value.as_strided((span,), (1,)).clone()
    return (copy.pin_memory() if value.is_pinned() else copy).as_strided(value.shape, value.stride())


def _error(want: torch.Tensor, got: torch.Tensor) -> float:
    if not want.is_floating_point():
        return float((want != got).float().mean())
    # NaN that the reference gives too came from the model, and is reported with its stage elsewhere.
    error, size = (
        torch.linalg.vector_norm(x.where(want.isfinite(), 0), dtype=torch.float32) for x in (want - got, want)
    )
    return float(error / size.clamp(min=1e-30))
