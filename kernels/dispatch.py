"""Runs an operation on its Triton kernel once that has matched its reference implementation, and else on that.

An operation is a function in `reference/` with a namesake in `triton/`. It writes its results into
tensors that it is given, so it can be captured in a CUDA graph.
"""

from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any, ParamSpec

import torch

from .formats.matrix import Matrix
from .formats.workspace import Workspace
from .profiles.gpu import triton_problem
from .self_check import TOLERANCE, self_check

Arguments = ParamSpec("Arguments")
Operation = Callable[..., None]

_CHECKED_ROWS = 256
# Enough to get the tile of any larger matrix. One token's depends on the columns alone.
_CHECKED_OUTPUTS, _CHECKED_OUTPUTS_OF_ONE_TOKEN = 8192, 256


def triton_namesake(reference: Operation) -> Operation:
    module = import_module(f".triton.{reference.__module__.rpartition('.')[2]}", __package__)
    return getattr(module, reference.__name__)


def mismatch(reference: Operation, *arguments: Any) -> str | None:
    # The chunked delta rule keeps its state in fp32, but multiplies in the activations' type.
    # In the fp8 MLP, a last bit's difference in a token's largest activation rounds all its others anew.
    own = {"delta_chunk": TOLERANCE.get(arguments[0].dtype), "add_norm_mlp": 0.15}
    tolerance = own.get(reference.__name__)
    return self_check(lambda *copies: triton_namesake(reference)(*copies), reference, *arguments, tolerance=tolerance)


def _first_rows(arguments: tuple[Any, ...]) -> list[Any]:
    """A long prefill is checked on its first rows, as the check holds several copies of everything."""
    rows = len(arguments[0])
    return [
        value[:_CHECKED_ROWS] if isinstance(value, torch.Tensor) and value.shape[:1] == (rows,) else value
        for value in arguments
    ]


def _first_outputs(arguments: list[Any]) -> list[Any]:
    """A compressed matrix is checked in mid-answer, where unpacking all of it would show as a pause."""
    x, matrix, *rest = arguments
    most = _CHECKED_OUTPUTS_OF_ONE_TOKEN if len(x) == 1 else _CHECKED_OUTPUTS
    if not (isinstance(matrix, Matrix) and matrix.format == "compressed" and matrix.rows > most):
        return arguments
    cut = (each[:, : each.shape[1] * most // matrix.rows] if isinstance(each, torch.Tensor) else each for each in rest)
    return [x, matrix[:most], *cut]


def _variant(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape[-1] if value.is_floating_point() or value.ndim > 1 else 0
    return getattr(value, "variant", value)


class Kernels:
    """The operations of one loaded model on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.missing = triton_problem(device)
        self.problems: list[str] = []
        self.used: dict[str, str] = {}  # operation -> "triton" or "torch"
        self.workspace = Workspace()  # of the quantised matmuls; released when the model leaves the device
        self._chosen: dict[Hashable, Operation] = {}

    def __call__(self, reference: Callable[Arguments, None], *args: Arguments.args, **_: Arguments.kwargs) -> None:
        """Run an operation on positional arguments, the first of which has one row a token."""
        first: Any = args[0]
        # Only the matmuls, whose second argument is their matrix, have other kernels for other numbers of tokens.
        size = min(len(first) - 1, 128).bit_length() if isinstance(args[1], Matrix) else 0
        key = (reference, size, *map(_variant, args))
        chosen = self._chosen.get(key)
        if chosen is None:
            chosen = self._chosen[key] = self.choose(reference, *args)
        chosen(*args)

    def choose(self, reference: Operation, *arguments: Any) -> Operation:
        """What is to run, after a check on these arguments."""
        if self.missing is None:
            problem = mismatch(reference, *_first_outputs(_first_rows(arguments)))
            if problem is None:
                self.used.setdefault(reference.__name__, "triton")
                return triton_namesake(reference)
            self.problems.append(f"The {reference.__name__} kernel failed its self-check ({problem}); plain torch ran.")
        self.used[reference.__name__] = "torch"
        return reference
