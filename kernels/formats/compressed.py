"""bfloat16 weights, rearranged in their own memory so that a product reads 12 of each 16 bits. Nothing is lost.

A weight's high byte is its sign and seven bits of exponent, and those seven are nearly always within 7 of the largest
nearby. Each row is cut into blocks of 4,096 columns, the last of which may be shorter. A block has a header:

bits 0 to 7     its top: 128 plus its largest seven bits. 0 while the block is not compressed
bits 8 to 23    for each 256 columns, whether the last plane holds anything

and four planes, each with four words for every run of 32 columns. The first two hold the low bytes. Of the top less
each high byte, the third holds the highest and the three lowest bits, and the last the four that are nearly always 0.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .layouts import RUN

BLOCK_RUNS = 128
FLAG_RUNS = 8
HIGH_BYTES, CODE_BITS = 0xFF00FF00 - 2**32, 0x87878787 - 2**32
EACH_BYTE = 0x01010101


def blank_headers(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, -(-columns // (BLOCK_RUNS * RUN)), dtype=torch.int32, device=device)


def blocks(words: Tensor, headers: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(words.split(BLOCK_RUNS * RUN // 2, dim=1), headers.split(1, dim=1), strict=True)


def compressed_block(block: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, words) of pairs of weights -> as many words of planes, and the headers (rows, 1)."""
    parts = block.unflatten(1, (-1, 4, 4)).unbind(2)
    top = torch.maximum(block >> 8 & 127, block >> 24 & 127).amax(dim=1, keepdim=True) + 128
    tops = top[..., None] * EACH_BYTE
    (high, low), (next_high, next_low) = (_dealt(parts[at], parts[at + 1], HIGH_BYTES, 8) for at in (0, 2))
    codes, rest = _dealt(tops - high, tops - next_high, CODE_BITS, 4)
    needed = functional.pad(rest.any(dim=2), (0, BLOCK_RUNS - rest.shape[1])).unflatten(1, (-1, FLAG_RUNS)).any(dim=2)
    flags = (needed << torch.arange(8, 24, device=block.device)).sum(dim=1, keepdim=True).int()
    planes = torch.stack([low, next_low, codes, rest], dim=1)
    # Where nothing needs the last plane, it is not even written.
    planes[:, 3] = rest.where(_flagged(flags, rest.shape[1]), block.unflatten(1, (4, -1, 4))[:, 3])
    return planes.flatten(1), top | flags


def plain_block(block: Tensor, header: Tensor) -> Tensor:
    low, next_low, codes, rest = block.unflatten(1, (4, -1, 4)).unbind(1)
    tops = (header & 255)[..., None] * EACH_BYTE
    below, next_below = _gathered(codes, rest * _flagged(header, rest.shape[1]), CODE_BITS, 4)
    parts = *_gathered(tops - below, low, HIGH_BYTES, 8), *_gathered(tops - next_below, next_low, HIGH_BYTES, 8)
    return torch.stack(parts, dim=2).flatten(1)


def plain_weights(words: Tensor, headers: Tensor) -> Tensor:
    return torch.cat([plain_block(*each) for each in blocks(words, headers)], dim=1).view(torch.bfloat16)


def _flagged(header: Tensor, runs: int) -> Tensor:
    return (header >> 8 + torch.arange(runs, device=header.device) // FLAG_RUNS & 1).bool()[..., None]


def _turned(word: Tensor, bits: int) -> Tensor:
    return word << bits | word >> 32 - bits & (1 << bits) - 1


def _dealt(one: Tensor, other: Tensor, mask: int, bits: int) -> tuple[Tensor, Tensor]:
    """Both words' bits under the mask in one word, and their others in a second. The mask fits its gaps `bits` on."""
    other = _turned(other, 32 - bits)
    return one & mask | other & ~mask, other & mask | one & ~mask


def _gathered(masked: Tensor, others: Tensor, mask: int, bits: int) -> tuple[Tensor, Tensor]:
    return masked & mask | others & ~mask, _turned(others & mask | masked & ~mask, bits)
