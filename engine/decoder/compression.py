"""Keeps a decoder's bfloat16 matrices compressed while one long answer runs, which then reads a quarter less.

They are rearranged in their own memory, and until `expand` only `Compression.decoder` can read them.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ...kernels.dispatch import Kernels, Operation
from ...kernels.formats.compressed import blank_headers
from ...kernels.formats.layouts import RUN
from ...kernels.formats.matrix import Matrix
from ...kernels.profiles.gpu import describe
from ...kernels.samples.compression import round_trip
from .layers import Decoder, matrices_of

# Compressing and expanding together take as long as so many tokens save. An answer that has lasted that long will
# probably go on for as long again. The count decides, and no clock, since the two forms' sums round differently.
BREAK_EVEN_TOKENS = 16
_LEAST_MATRIX_BYTES = 2**22  # a smaller one waits for its launch, not for its bytes
_LEAST_BYTES = 2**30  # of all together, to be worth further kernels and graphs


def _has_kernels(kernels: Kernels) -> bool:
    """Only NVIDIA's GPUs have the kernel for a few tokens, which checks drafts."""
    return kernels.missing is None and describe(kernels.device).sm >= 80


class Compression:
    def __init__(self, plain: Decoder, kernels: Kernels) -> None:
        self._plain, self._kernels = plain, kernels
        self.is_on = False
        self._touched: list[Matrix] = []  # outlasts an interruption, so that the next `expand` finishes the work

    @property
    def decoder(self) -> Decoder:
        """The one that can read the weights now."""
        return self.compressed_decoder if self.is_on else self._plain

    @cached_property
    def matrices(self) -> list[Matrix]:
        """Those that it compresses. A head that is also the embedding table must stay readable."""
        head = [] if self._plain.has_tied_head else [self._plain.head]
        found = [*(each for layer in self._plain.layers for _, each in matrices_of(layer)), *head]
        suited = list(filter(_suits, found)) if _has_kernels(self._kernels) else []
        return suited if sum(each.nbytes for each in suited) >= _LEAST_BYTES else []

    def compress(self) -> None:
        """Nothing happens once any kernel has failed its self-check."""
        if self.is_on or not self.matrices or self._kernels.problems:
            return
        compress, _ = self._operations
        if not self._kernels.problems:
            self._touched = list(self._forms.values())
            for matrix in self._touched:
                compress(matrix.values, matrix.scales)
            self.is_on = True

    def expand(self) -> None:
        """It allocates nothing, so it works when memory has run out."""
        self.is_on = False
        if self._touched:
            with torch.cuda.device_of(self._touched[0].values):  # Triton launches on the current device
                for matrix in self._touched:
                    self._operations[1](matrix.values, matrix.scales)
            self._touched = []

    @cached_property
    def _operations(self) -> list[Operation]:
        return [self._kernels.choose(reference, *sample) for reference, sample in round_trip(self._kernels.device)]

    @cached_property
    def _forms(self) -> dict[Matrix, Matrix]:
        forms, headers = {}, dict[int, torch.Tensor]()  # by address, in case layers share their weights
        for each in self.matrices:
            words, blank = each.values.view(torch.int32), blank_headers(each.rows, each.columns, self._kernels.device)
            forms[each] = replace(
                each, values=words, scales=headers.setdefault(words.data_ptr(), blank), format="compressed"
            )
        return forms

    @cached_property
    def compressed_decoder(self) -> Decoder:
        def form_of(matrix: Matrix) -> Matrix:
            return self._forms.get(matrix, matrix)

        layers = [_with_matrices(layer, form_of) for layer in self._plain.layers]
        return replace(self._plain, layers=layers, head=form_of(self._plain.head))


def _suits(matrix: Matrix) -> bool:
    values = matrix.values
    is_plain = matrix.format == "dense" and matrix.below is None and not matrix.on_host and values.is_contiguous()
    fits = values.dtype == torch.bfloat16 and values.ndim == 2 and matrix.columns % RUN == 0
    return is_plain and fits and values.nbytes >= _LEAST_MATRIX_BYTES


def _with_matrices(part: Any, change: Callable[[Matrix], Matrix]) -> Any:
    if isinstance(part, Matrix):
        return change(part)
    if not is_dataclass(part) or isinstance(part, type):
        return part
    return replace(part, **{each.name: _with_matrices(getattr(part, each.name), change) for each in fields(part)})
