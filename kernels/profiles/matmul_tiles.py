"""Tile sizes of the matmul kernels, by rule from a matrix's shape.

The rules come from sweeps on Hopper. For one token, few warps with long rows did best, as they spend least on adding
across threads.
"""

from typing import NamedTuple

from ..formats.layouts import RUN, Format
from ..formats.matrix import Matrix
from .gpu import Gpu


class GemvTile(NamedTuple):
    rows: int
    threads: int  # side by side in a row. Each reads 8 plain values at a time, or a run of codes


class GemmTile(NamedTuple):
    tokens: int
    rows: int
    block: int  # columns at a time
    stages: int
    warps: int = 4
    lines: int = 0  # of 128 bytes in each row, that are fetched before the input is there
    persistent: bool = False  # each program takes many tiles


class ThinTile(NamedTuple):
    tiles: int  # of 16 rows
    warps: int  # side by side in a row, each with 128 columns at a time


THIN_TOKENS = 8
# For fp8 inputs on datacentre GPUs.
_LARGE, _SMALL = GemmTile(128, 256, 128, 3, 8), GemmTile(64, 64, 128, 6)
_HOPPER_LARGE = _LARGE._replace(stages=4, persistent=True)
_DEEP = GemmTile(64, 64, 256, 4)  # a small one that has a processor to itself


def lanes(gpu: Gpu) -> int:
    return 64 if gpu.arch.startswith("gfx9") else 32


def has_e4m3(gpu: Gpu) -> bool:
    return gpu.fp8 and not gpu.arch.startswith("gfx94")  # MI300's fp8 has another exponent bias


def has_units_for(format: Format, gpu: Gpu) -> bool:
    """Whether many tokens are better rounded to the weights' own 8-bit type."""
    if format == "fp8":
        return has_e4m3(gpu)
    # A scale for each block of columns costs as much as the 8-bit units save, except on desktop GPUs.
    desktop = gpu.sm in (86, 89, 120, 121) or gpu.arch.startswith("gfx12")
    return desktop and (format == "int8" or (format == "fp8_block" and has_e4m3(gpu)))


def gemv_tile(matrix: Matrix, gpu: Gpu) -> GemvTile:
    rule = _compressed_gemv if matrix.format == "compressed" else _coded_gemv if matrix.layout.low else _plain_gemv
    rows, threads = rule(matrix)
    return GemvTile(rows, max(threads, lanes(gpu)))


def _plain_gemv(matrix: Matrix) -> tuple[int, int]:
    width = matrix.columns
    if width < 1024:
        return 4, 32
    if matrix.bits is None:
        return 4, 256 if width >= 4096 and width % 2048 == 0 else 128
    return (4, 128) if width > 6144 else (2, 64)


def _coded_gemv(matrix: Matrix) -> tuple[int, int]:
    runs = -(-matrix.columns // RUN)
    if runs > 192:
        return 4, 128
    return 4, 64 if runs % 64 == 0 and matrix.rows <= 8192 else 32


def _compressed_gemv(matrix: Matrix) -> tuple[int, int]:
    """Each further turn of the threads over a row adds to the time that compiling takes."""
    runs = matrix.columns // RUN
    return 4, 128 if runs > 192 else 64 if runs > 96 else 32


def is_thin(tokens: int, activation_bytes: int, matrix: Matrix, gpu: Gpu) -> bool:
    """On dense weights cuBLAS was faster, and on plain 8-bit ones the GEMM."""
    suits = (matrix.layout.low > 0 or matrix.format == "compressed") and matrix.columns % RUN == 0
    return suits and tokens <= THIN_TOKENS and gpu.sm >= 80 and activation_bytes == 2


def thin_tile(matrix: Matrix, gpu: Gpu) -> ThinTile:
    """Few rows need wide programs to keep enough loads under way. Narrow codes share each load of the inputs."""
    if matrix.rows <= 32 * gpu.processors and matrix.columns >= 2048:
        return ThinTile(1, 16)
    return ThinTile(2 if matrix.layout.bits <= 4 else 1, 8)


def gemm_tiles(matrix: Matrix, activation_bytes: int, gpu: Gpu) -> tuple[GemmTile, GemmTile]:
    """For a few tokens, and for more. Their numbers of tokens are the same for every format."""
    # Each half of a tile must hold the runs that share a word, and in some formats those are four.
    block = (
        256 if matrix.bits in (3, 5) or matrix.format == "IQ4_XS" else 128 if matrix.bits else 128 // activation_bytes
    )
    if gpu.sm >= 80 and activation_bytes == 2:
        many = GemmTile(64, 64, block, 3 if block <= 128 else 2)
        # More rows share each load of the inputs. Other codes take too many registers for two such programs at once.
        if matrix.format == "int4" and gpu.sm == 90:
            return GemmTile(16, 128, 256, 3, 8, lines=4), GemmTile(64, 128, block, 4, 8)
        if matrix.layout.low:
            return GemmTile(16, 64, 256, 3, lines=4), many
        return GemmTile(16, 32, 256, 3, 2) if matrix.bits else GemmTile(16, 64, block, 4), many
    # Here both operands pass through shared memory unpacked, and there may be only 64 KiB of it.
    rows = min(64, 16384 // (block * activation_bytes))
    stages = 2 if activation_bytes == 2 and block <= 128 else 1
    return GemmTile(16, rows, block, stages), GemmTile(128 // activation_bytes, rows, block, stages)


def gated_tile(matrix: Matrix, activation_bytes: int, gpu: Gpu) -> GemmTile | None:
    """For dense weights and thousands of tokens. It multiplies more slowly than cuBLAS, but stores a third as much."""
    is_plain = matrix.scales is None and matrix.below is None and matrix.order is None and not matrix.on_host
    suits = gpu.sm == 90 and activation_bytes == 2 and is_plain and matrix.rows % 16 == 0
    return _HOPPER_LARGE._replace(block=64) if suits else None


def partial_sums(gpu: Gpu) -> int:
    """The most float32 that the splits of one product hand over."""
    return 8192 * gpu.processors


def gemm_splits(matrix: Matrix, tile: GemmTile, token_blocks: int, gpu: Gpu) -> int:
    """Among how many programs the columns are shared, so that every processor has several."""
    tiles, blocks = token_blocks * -(-matrix.rows // tile.rows), -(-matrix.columns // tile.block)
    # Adding up costs about as much as a few blocks, so a product that already fills the GPU is not split.
    programs = min(8 * gpu.processors // tile.warps, partial_sums(gpu) // (tile.tokens * tile.rows))
    share = max(-(-blocks // max(programs // tiles, 1)), 4)
    return -(-blocks // share)


def rounded_tiles(matrix: Matrix, tokens: int, gpu: Gpu) -> list[tuple[GemmTile, int, int]]:
    """Each tile with the tokens from and to which it serves. Which tiles they are does not depend on the tokens."""
    if gpu.sm not in (90, 100, 103):
        return [(GemmTile(128, 128, 128, 3 if gpu.sm else 2, 8), 0, tokens)]
    if matrix.format != "fp8":
        return [(GemmTile(64, 128, 128, 4) if matrix.format == "int8" else GemmTile(128, 64, 128, 4), 0, tokens)]
    # A large tile fills a processor. A last wave of them that would leave most idle goes to small tiles instead.
    across, blocks = -(-matrix.rows // _LARGE.rows), -(-tokens // _LARGE.tokens)
    whole = blocks * across // gpu.processors * gpu.processors // across
    edge = min(whole * _LARGE.tokens, tokens) if (blocks - whole) * across <= gpu.processors // 4 else tokens
    is_narrow = matrix.rows * _LARGE.tokens <= gpu.processors * _SMALL.rows * _SMALL.tokens
    return [(_HOPPER_LARGE if gpu.sm == 90 else _LARGE, 0, edge), (_DEEP if is_narrow else _SMALL, edge, tokens)]
