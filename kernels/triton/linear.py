"""Linear layers over dense and quantised matrices. Nothing here syncs with the host, or allocates more than once."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.layouts import Format
from ..formats.matrix import Matrix
from ..profiles.gpu import describe
from ..profiles.matmul_tiles import gated_tile, is_thin
from ..reference import linear as reference
from ..reference.activation import Activation
from .activation import gated
from .gemm import gemm
from .gemv import gemv, stored_values
from .launcher import Launcher
from .persistent_gemm import persistent_gemm
from .rounded_gemm import rounded_gemm
from .thin_gemm import thin_gemm
from .tiles import tile_columns, weight_tile

_ROOM = 96 << 20  # bytes for unpacked weights or rounded inputs: one projection of an 8B model's MLP
_UNPACKED_ROWS, _UNPACKED_COLUMNS = 8, 512  # by each program


def linear(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    if matrix.below is not None:
        for rows, part in matrix.parts():
            linear(x, part, out[:, rows])
    elif matrix.on_host:
        linear(x, matrix.fetched(x.device), out)
    elif matrix.order is not None:
        reordered = matrix.workspace.take("reordered", x.numel(), x.dtype, x.device).view(x.shape)
        linear(torch.index_select(x, 1, matrix.order, out=reordered), replace(matrix, order=None), out)
    elif len(x) == 1:
        gemv(x, matrix, None, None, out)
    elif is_thin(len(x), x.element_size(), matrix, describe(x.device)):
        thin_gemm(x, matrix, None, out)
    elif matrix.scales is None:
        reference.linear(x, matrix, out)  # cuBLAS
    elif reference.rounds(x, matrix):
        rounded_gemm(x, matrix, None, room_of(x, matrix), out)
    elif len(x) <= reference.FEW_TOKENS:
        gemm(x, matrix, out)
    else:
        _unpacked_gemm(x, matrix, room_of(x, matrix), out)


def room_of(x: Tensor, matrix: Matrix) -> Tensor:
    return matrix.workspace.take("many tokens", _ROOM, torch.uint8, x.device, _ROOM)


def _unpacked_gemm(x: Tensor, matrix: Matrix, room: Tensor, out: Tensor) -> None:
    """With many tokens, unpacking once for cuBLAS beats unpacking for each block of them."""
    for rows, slab in matrix.slabs(len(room) // x.element_size()):
        assert slab.scales is not None
        dense = room.view(x.dtype)[: slab.rows * slab.columns].view(slab.rows, -1)
        unpack(dense, slab.values, slab.scales, slab.format)
        reference.linear(x, replace(slab, values=dense, scales=None, format="dense"), out[:, rows])


def gated_linear(x: Tensor, matrix: Matrix, activation: Activation, scratch: Tensor, out: Tensor) -> None:
    is_plain = matrix.below is None and matrix.order is None
    if is_plain and len(x) == 1:
        gemv(x, matrix.fetched(x.device), activation, None, out)
    elif is_plain and is_thin(len(x), x.element_size(), matrix, describe(x.device)):
        thin_gemm(x, matrix.fetched(x.device), activation, out)
    elif is_plain and reference.rounds(x, matrix):
        rounded_gemm(x, matrix.fetched(x.device), activation, room_of(x, matrix), out)
    else:
        linear(x, matrix, scratch)
        gate, up = scratch.chunk(2, dim=1)
        gated(gate, up, activation, out)


def batch_gated_linear(x: Tensor, matrix: Matrix, activation: Activation, scratch: Tensor, out: Tensor) -> None:
    tile = gated_tile(matrix, x.element_size(), describe(x.device))
    if tile and not any(each.data_ptr() % 16 or each.stride(0) % 8 for each in (x, matrix.values, out)):
        persistent_gemm(x, None, matrix, activation, out, tile, len(x))
    else:
        gated_linear(x, matrix, activation, scratch, out)


@Launcher
@triton.jit(do_not_specialize=["rows", "columns"], do_not_specialize_on_alignment=["scales", "ids"])
def _unpack(
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    LAYOUT: tl.constexpr,
    MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = columns // MULTIPLE * MULTIPLE  # tells the compiler that rows are aligned
    blocks = tl.cdiv(columns, BLOCK)
    wanted = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)
    row, start = tl.minimum(wanted, rows - 1).to(tl.int64), tl.program_id(0) % blocks * BLOCK
    source = row if ids is None else tl.load(ids + row).to(tl.int64)
    weights = weight_tile(values, scales, source, start, columns, LAYOUT, BLOCK, tl.float32, False)
    if LAYOUT.scales == "row":
        weights *= tl.load(scales + source)[:, None]
    column = start + tile_columns(LAYOUT, BLOCK)[None, :]
    inside = (wanted[:, None] < rows) & (column < columns)
    tl.store(out + row[:, None] * columns + column, weights.to(out.dtype.element_ty), mask=inside)


def unpack(out: Tensor, values: Tensor, scales: Tensor, format: Format) -> None:
    embedding(None, Matrix(values, out.shape[1], scales, format=format), out)


def embedding(ids: Tensor | None, matrix: Matrix, out: Tensor) -> None:
    if ids is not None and matrix.scales is None:
        torch.index_select(matrix.values, 0, ids, out=out)
        return
    rows, columns = out.shape
    _unpack(
        (-(-rows // _UNPACKED_ROWS) * -(-columns // _UNPACKED_COLUMNS), 1, 1),
        (out, stored_values(matrix, describe(out.device)), matrix.scales, ids),
        (rows, columns),
        (matrix.layout, 1 if columns % 16 else 16, _UNPACKED_ROWS, _UNPACKED_COLUMNS),
    )
