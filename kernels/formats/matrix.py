"""A weight matrix, or a stack of experts' matrices, in one of the formats that the kernels read.

dense   values (..., rows, columns) in the activations' type
int8    values (..., rows, columns) int8, scales (..., rows) float32; weight = value * scale
int4    values (..., rows, groups * 32) uint8, scales (..., rows, groups, 2) bfloat16 holding step and centre;
        weight = (code - 8) * step + centre. Byte j of a group holds column j in its low half and j + 32 in its high.
int4_tiled  int4 with the groups of every eight rows interleaved, as torch's own kernel reads them
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

Format = Literal["dense", "int8", "int4", "int4_tiled"]
GROUP = 64
TILE_ROWS = 8


@dataclass(frozen=True, eq=False)
class Matrix:
    values: Tensor
    columns: int
    scales: Tensor | None = None
    bias: Tensor | None = None
    format: Format = "dense"

    @property
    def rows(self) -> int:
        return self.values.shape[-2]

    @property
    def bits(self) -> int | None:
        """The width of a quantised weight, and None for a dense one."""
        return {"int8": 8, "int4": 4, "int4_tiled": 4}.get(self.format)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.scales, self.bias) if part is not None)

    @cached_property
    def variant(self) -> Hashable:
        return self.values.dtype, self.values.shape, self.columns, self.bias is None, self.format

    def __getitem__(self, index: slice | Tensor) -> "Matrix":
        """Some rows of a matrix, or some experts of a stack."""
        scales, bias = (None if part is None else part[index] for part in (self.scales, self.bias))
        return replace(self, values=self.values[index], scales=scales, bias=bias)

    def slabs(self, weights: int) -> Iterator[tuple[slice, "Matrix"]]:
        """Runs of rows with about this many weights each, so that no more than that is ever unpacked."""
        step = max(weights // self.columns // TILE_ROWS, 1) * TILE_ROWS
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            yield rows, self[rows]

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        device, shape = self.values.device, self.values.shape[:-1]
        if self.format == "int8":
            out = torch.empty(self.values.shape, dtype=dtype, device=device)
            return torch.mul(self.values, self.scales[..., None], out=out)
        groups = self.scales.shape[-2]
        tiled = self.format == "int4_tiled"
        pairs = self.values.view(-1, groups, TILE_ROWS, GROUP // 2).transpose(1, 2) if tiled else self.values
        pairs = pairs.reshape(*shape, groups, GROUP // 2)
        step, centre = self.scales.float().split(1, dim=-1)
        out = torch.empty(*shape, groups, GROUP, dtype=dtype, device=device)
        torch.addcmul(centre - 8 * step, torch.cat((pairs & 15, pairs >> 4), dim=-1), step, out=out)
        return out.flatten(-2)[..., : self.columns]
