"""A weight matrix, or a stack of experts' matrices, in one of the formats of `layouts.py`.

`values` and `scales` both begin with the dimensions (..., rows), so rows can be moved without unpacking them.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from .layouts import LAYOUTS, TILE_ROWS, Format, Layout
from .unpacking import unpacked
from .workspace import Workspace

_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Matrix:
    values: Tensor
    columns: int
    scales: Tensor | None = None
    bias: Tensor | None = None
    format: Format = "dense"
    order: Tensor | None = None  # stored column k is column order[k] of the weight
    below: "Matrix | None" = None  # further rows, stored in another way
    rounds_inputs: bool = False  # many tokens at once are rounded to the weights' 8-bit type
    workspace: Workspace = field(default_factory=Workspace)
    on_host: bool = False  # its values and scales, in pinned memory
    slots: Tensor | None = None  # of a stack that is a cache: expert e is values[slots[e]]

    @property
    def rows(self) -> int:
        return self.values.shape[-2] + (self.below.rows if self.below else 0)

    @property
    def experts(self) -> int:
        return len(self.values if self.slots is None else self.slots)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.format]

    @property
    def bits(self) -> int | None:
        """The width of a quantised weight, and None for a dense one."""
        return self.layout.bits or None

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (self.values, self.scales, self.bias, self.order, self.below) if part is not None
        )

    @cached_property
    def variant(self) -> Hashable:
        stored = self.values.dtype, self.values.shape, self.columns, self.format, self.rounds_inputs
        absent = self.bias is None, self.order is None, self.slots is None
        return *stored, *absent, self.on_host, self.below and self.below.variant

    def fetched(self, device: torch.device) -> "Matrix":
        """Itself, or else a copy on the device that lasts until the next. So no product reads the bus twice."""
        if not self.on_host or self.scales is None:
            return self
        start = -(-self.values.nbytes // _ALIGNMENT) * _ALIGNMENT
        room = self.workspace.take("staging", start + self.scales.nbytes, torch.uint8, device, self.workspace.staging)
        values, scales = (
            room[first : first + part.nbytes].view(part.dtype).view(part.shape).copy_(part, non_blocking=True)
            for first, part in ((0, self.values), (start, self.scales))
        )
        return replace(self, values=values, scales=scales, on_host=False)

    def parts(self) -> Iterator[tuple[slice, "Matrix"]]:
        """The runs of rows that are each stored in one way."""
        start, part = 0, self
        while True:
            end = start + part.values.shape[-2]
            yield slice(start, end), replace(part, below=None) if part.below else part
            if part.below is None:
                return
            start, part = end, part.below

    def __getitem__(self, index: slice | Tensor) -> "Matrix":
        """Some rows of a matrix, or some experts of a stack."""
        return self.rearranged(lambda part: part[index])

    def rearranged(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """With a change to the leading dimensions, or to the device, of all that it holds for each row."""
        assert self.below is None
        scales, bias = (None if part is None else change(part) for part in (self.scales, self.bias))
        values = change(self.values)
        order = None if self.order is None else self.order.to(values.device)
        return replace(self, values=values, scales=scales, bias=bias, order=order)

    def with_columns(self, index: Tensor) -> "Matrix":
        """`weight[:, index]` for a permutation. The codes stay where they are, and each input is reordered instead."""
        assert self.below is None and self.values.ndim == 2
        places = index.to(self.values.device).argsort().int()
        return replace(self, order=places if self.order is None else places[self.order])

    def slabs(self, weights: int) -> Iterator[tuple[slice, "Matrix"]]:
        """Even runs of rows with at most about this many weights each, so that no more is ever unpacked."""
        most = max(weights // self.columns // TILE_ROWS, 1)
        tiles = -(-self.rows // TILE_ROWS)
        step = -(-tiles // -(-tiles // most)) * TILE_ROWS
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            yield rows, self[rows]

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.below is not None:
            return torch.cat([part.dense(dtype) for _, part in self.parts()])
        if self.scales is None:
            return self.values.to(dtype)
        stored = unpacked(self.values, self.scales, self.columns, self.format, dtype)
        return stored if self.order is None else stored[..., self.order.argsort()]


def concatenated(matrices: Sequence[Matrix], dim: int) -> Matrix:
    """Matrices or stacks of one format, without biases, joined along their rows or experts. `dim` counts from 0."""
    first = matrices[0]
    if not all(stored_alike(first, matrix) for matrix in matrices):
        raise ValueError(f"matrices in {sorted({matrix.format for matrix in matrices})} cannot be joined")
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    values = torch.cat([matrix.values for matrix in matrices], dim)
    return replace(first, values=values, scales=torch.cat(scales, dim) if scales else None)


def stored_alike(one: Matrix, other: Matrix) -> bool:
    if (one.format, one.values.dtype, one.columns) != (other.format, other.values.dtype, other.columns):
        return False
    if one.order is None or other.order is None:
        return one.order is other.order
    return torch.equal(one.order, other.order)
