"""Compresses a bfloat16 matrix in place, and expands it again. See `formats/compressed.py`.

Each skips the blocks that already have its form, so one that was interrupted can be finished or undone.
"""

from torch import Tensor

from ..formats.compressed import blocks, compressed_block, plain_block


def compress(words: Tensor, headers: Tensor) -> None:
    for block, header in blocks(words, headers):
        planes, new_header = compressed_block(block)
        block.copy_(planes.where(header == 0, block))
        header.copy_(new_header.where(header == 0, header))


def expand(words: Tensor, headers: Tensor) -> None:
    for block, header in blocks(words, headers):
        block.copy_(plain_block(block, header).where(header != 0, block))
        header.zero_()
