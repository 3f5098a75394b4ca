"""Tile sizes of the matmul kernels, by rule from a matrix's shape. The number of tokens plays no part.

The rules come from sweeps on Hopper. Few warps with long rows did best, as they spend least on adding across threads.
"""

from typing import NamedTuple

from ..formats.matrix import Matrix
from .gpu import Gpu


class GemvTile(NamedTuple):
    rows: int
    block: int  # stored values of each row that a program reads at a time


class GemmTile(NamedTuple):
    tokens: int
    rows: int
    block: int
    stages: int


def lanes(gpu: Gpu) -> int:
    return 64 if gpu.arch.startswith("gfx9") else 32


def gemv_tile(matrix: Matrix) -> GemvTile:
    width = matrix.values.shape[-1]
    if width < 1024:
        return GemvTile(4, 256)
    if matrix.bits is None:
        return GemvTile(4, 2048 if width >= 4096 and width % 2048 == 0 else 1024)
    if matrix.bits == 8:
        return GemvTile(4, 1024) if width > 6144 else GemvTile(2, 512)
    if width > 3072:
        return GemvTile(4, 1024)
    return GemvTile(8, 512) if width % 512 == 0 else GemvTile(4, 256)


def gemm_tile(matrix: Matrix, activation_bytes: int, gpu: Gpu) -> GemmTile:
    block = (256 if matrix.bits == 8 else 128) // activation_bytes
    return GemmTile(32, 64, block, 4 if gpu.sm >= 80 else 2)  # the others have 64 KiB of shared memory
