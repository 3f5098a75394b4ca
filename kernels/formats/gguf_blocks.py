"""GGUF's quantised blocks as matrices. Bits only move: no weight is rounded again."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .layouts import LAYOUTS, Format
from .matrix import Matrix
from .packing import by_slabs
from .planes import to_planes

# What a type's blocks (rows, blocks, bytes) hold: codes, float16 factors, and a K type's multiples of those.
Fields = tuple[Tensor, Tensor, Tensor | None]


def _spread(packed: Tensor, bits: int, apart: int) -> Tensor:
    """The fields of each byte, lowest first, which belong `apart` places from one another."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(-1, (-1, 1, apart)) >> shifts).bitwise_and_((1 << bits) - 1).flatten(-3)


def _four_bits(blocks: Tensor) -> Fields:
    return _spread(blocks[..., -16:], 4, 16), blocks[..., :-16], None


def _five_bits(blocks: Tensor) -> Fields:
    return _spread(blocks[..., -16:], 4, 16) | _spread(blocks[..., -20:-16], 1, 1) << 4, blocks[..., :-20], None


def _q8_0(blocks: Tensor) -> Fields:
    return blocks[..., 2:] ^ 128, blocks[..., :2], None


def _q2_k(blocks: Tensor) -> Fields:
    multiples, codes, factors = blocks.split((16, 64, 4), dim=-1)
    return _spread(codes, 2, 32), factors, multiples


def _q3_k(blocks: Tensor) -> Fields:
    high, low, low_multiples, high_multiples, factor = blocks.split((32, 64, 8, 4, 2), dim=-1)
    multiples = _spread(low_multiples, 4, 8) | _spread(high_multiples, 2, 4) << 4
    return _spread(low, 2, 32) | _spread(high, 1, 32) << 2, factor, multiples - 32


def _q4_k(blocks: Tensor) -> Fields:
    # Of eight steps and eight zeros, the first four have a byte each, whose two spare bits top up the last four.
    first, shared = blocks[..., 4:12].unflatten(-1, (2, 4)), _spread(blocks[..., 12:16], 4, 4).unflatten(-1, (2, 4))
    multiples = torch.cat((first & 63, shared | first >> 6 << 4), dim=-1).mT.flatten(-2)
    return _spread(blocks[..., -128:], 4, 32), blocks[..., :4], multiples


def _q5_k(blocks: Tensor) -> Fields:
    low, factors, multiples = _q4_k(blocks)
    return low | _spread(blocks[..., 16:48], 1, 32) << 4, factors, multiples


def _q6_k(blocks: Tensor) -> Fields:
    low, high, multiples, factor = blocks.split((128, 64, 16, 2), dim=-1)
    return _spread(low, 4, 64) | _spread(high, 2, 32) << 4, factor, multiples


def _iq4_xs(blocks: Tensor) -> Fields:
    factor, high, low, codes = blocks.split((2, 2, 4, 128), dim=-1)
    return _spread(codes, 4, 16), factor, (_spread(low, 4, 1) | _spread(high, 2, 1) << 4) - 32


# The weights and the bytes of a block, and its reader.
GGUF_TYPES: dict[Format, tuple[int, int, Callable[[Tensor], Fields]]] = {
    "Q4_0": (32, 18, _four_bits),
    "Q4_1": (32, 20, _four_bits),
    "Q5_0": (32, 22, _five_bits),
    "Q5_1": (32, 24, _five_bits),
    "Q8_0": (32, 34, _q8_0),
    "Q2_K": (256, 84, _q2_k),
    "Q3_K": (256, 110, _q3_k),
    "Q4_K": (256, 144, _q4_k),
    "Q5_K": (256, 176, _q5_k),
    "Q6_K": (256, 210, _q6_k),
    "IQ4_NL": (32, 18, _four_bits),
    "IQ4_XS": (256, 136, _iq4_xs),
}


def from_gguf(data: Tensor, format: Format, device: torch.device) -> Matrix:
    """`data` is uint8 (..., rows, bytes of a row). It is repacked on `device`, a slab at a time."""
    block_weights, block_bytes, read = GGUF_TYPES[format]
    layout = LAYOUTS[format]

    def repack(rows: Tensor) -> tuple[Tensor, Tensor]:
        codes, factors, multiples = read(rows.unflatten(1, (-1, block_bytes)))
        if multiples is not None:
            words = functional.pad(factors, (0, 4 - factors.shape[-1]))
            scales = torch.cat((words.flatten(1), multiples.flatten(1)), dim=1)
        else:
            scales = factors.clone(memory_format=torch.contiguous_format).view(torch.float16)
            if layout.scales == "step":
                scales = functional.pad(scales[..., 0], (0, scales.shape[1] % 2))  # kernels read whole words
        return to_planes(codes.flatten(1), layout), scales

    return by_slabs(repack, format, data.shape[-1] // block_bytes * block_weights, device, data)
