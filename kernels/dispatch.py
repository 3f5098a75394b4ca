"""Runs an operation on its Triton kernel once that has matched its reference implementation, and else on that.

An operation is a function in `reference/` with a namesake in `triton/`. It writes its results into
tensors that it is given, so it can be captured in a CUDA graph.
"""

from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any, ParamSpec

import torch

from .profiles.gpu import triton_problem

Arguments = ParamSpec("Arguments")
Operation = Callable[..., None]

# Relative to the result's norm. Half types differ from the reference implementation by a few roundings.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_CHECKED_ROWS = 256


def triton_namesake(reference: Operation) -> Operation:
    module = import_module(f".triton.{reference.__module__.rpartition('.')[2]}", __package__)
    kernel: Operation = getattr(module, reference.__name__)
    return kernel


def mismatch(reference: Operation, *arguments: Any) -> str | None:
    """Run the kernel and its reference implementation on copies of the arguments, and say how they differ.

    Arguments whose names begin with `scratch` are workspace, and are not compared.
    """
    expected, actual = [[_copy(value) for value in arguments] for _ in range(2)]
    reference(*expected)
    triton_namesake(reference)(*actual)
    for name, want, got in zip(reference.__code__.co_varnames, expected, actual, strict=False):
        if isinstance(want, torch.Tensor) and not name.startswith("scratch") and not _close(want, got):
            return f"its `{name}` differs from plain torch's"
    return None


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # Strides select the compiled variant, so the copy keeps them.
    span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.as_strided((span,), (1,)).clone().as_strided(value.shape, value.stride())


def _close(want: torch.Tensor, got: torch.Tensor) -> bool:
    if want.dtype not in _TOLERANCE:
        return torch.equal(want, got)
    # NaN that the reference implementation gives too came from the model, and is reported with its stage elsewhere.
    finite = want.isfinite()
    error = torch.linalg.vector_norm((want - got).where(finite, 0), dtype=torch.float32)
    return bool(error <= _TOLERANCE[want.dtype] * torch.linalg.vector_norm(want.where(finite, 0), dtype=torch.float32))


def _first_rows(arguments: tuple[Any, ...]) -> list[Any]:
    """A long prefill is checked on its first rows, as the check holds several copies of everything."""
    rows = len(arguments[0])
    return [
        value[:_CHECKED_ROWS] if isinstance(value, torch.Tensor) and value.shape[:1] == (rows,) else value
        for value in arguments
    ]


def _variant(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape[-1]
    variant: Hashable = getattr(value, "variant", value)
    return variant


class Kernels:
    """The operations of one loaded model on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.missing = triton_problem(device)
        self.problems: list[str] = []
        self.used: dict[str, str] = {}  # operation -> "triton" or "torch"
        self._chosen: dict[Hashable, Operation] = {}

    def __call__(self, reference: Callable[Arguments, None], *args: Arguments.args, **_: Arguments.kwargs) -> None:
        """Run an operation on positional arguments, the first of which has one row a token."""
        first: Any = args[0]
        key = (reference, min(len(first) - 1, 128).bit_length(), *map(_variant, args))
        chosen = self._chosen.get(key)
        if chosen is None:
            chosen = self._chosen[key] = self._choose(reference, args)
        chosen(*args)

    def _choose(self, reference: Operation, arguments: tuple[Any, ...]) -> Operation:
        if self.missing is None:
            try:
                problem = mismatch(reference, *_first_rows(arguments))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            if problem is None:
                self.used.setdefault(reference.__name__, "triton")
                return triton_namesake(reference)
            self.problems.append(f"The {reference.__name__} kernel failed its self-check ({problem}); plain torch ran.")
        self.used[reference.__name__] = "torch"
        return reference
