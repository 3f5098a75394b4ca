"""Inputs for the linear layers and the experts, and matrices in every format."""

from dataclasses import replace

import torch
from torch import Tensor

from ..formats.compressed import blank_headers
from ..formats.gguf_blocks import GGUF_TYPES, from_gguf
from ..formats.layouts import LAYOUTS, Format
from ..formats.matrix import Matrix
from ..formats.packing import Bits, pack
from ..formats.published import from_affine, from_fp8_blocks, from_table
from ..reference.compression import compress
from ..reference.experts import experts, route, scratch_for
from ..reference.linear import batch_gated_linear, embedding, gated_linear, linear, unpack
from . import Samples, makers

_ROUNDED: dict[Format, Bits] = {"int8": 8, "int4": 4, "fp8": "fp8"}
# Where the float16 factors begin in a block of the GGUF types that do not begin with them.
_FACTORS_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}


def random_matrix(format: Format, weight: Tensor) -> Matrix:
    """`weight` in a format that Fovea rounds to. In any other, random codes of its shape and about its size."""
    device, (*shape, columns), layout = weight.device, weight.shape, LAYOUTS[format]
    if format == "dense":
        return Matrix(weight, columns)
    if format == "compressed":
        words = weight.to(torch.bfloat16, copy=True).contiguous().view(torch.int32)
        headers = blank_headers(len(weight), columns, device)
        compress(words, headers)
        return Matrix(words, columns, headers, format=format)
    if format in _ROUNDED:
        return pack(weight, _ROUNDED[format], device)
    generator = torch.Generator(device).manual_seed(columns)

    def integers(end: int, *size: int) -> Tensor:
        return torch.randint(end, (*shape, *size), generator=generator, device=device, dtype=torch.uint8)

    if format in GGUF_TYPES:
        block_weights, block_bytes, _ = GGUF_TYPES[format]
        blocks, at = integers(256, columns // block_weights, block_bytes), _FACTORS_AT.get(format, 0)
        count = 2 if layout.scales in ("step_zero", "k_bytes", "k_nibbles") else 1
        factors = weight.unflatten(-1, (-1, block_weights))[..., :count] / (128 if layout.table else 1 << layout.bits)
        factors = (factors / (16 if block_weights == 256 else 1)).half().contiguous()
        blocks[..., at : at + 2 * count] = factors.view(torch.uint8)
        return from_gguf(blocks.flatten(-2), format, device)
    steps = weight[..., :: layout.group]
    if format == "fp8_block":
        values = (integers(120, columns) + 128 * integers(2, columns)).view(torch.float8_e4m3fn)
        return from_fp8_blocks(values, steps / 64, (1, layout.group), device)
    codes = integers(1 << layout.bits, columns)
    if layout.table:
        return from_table(codes, steps, format, layout.group, device)
    zeros = integers(1 << layout.bits, steps.shape[-1])
    return from_affine(codes, steps / (1 << layout.bits), zeros, layout.bits, layout.group, device)


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    random, blank = makers(device, dtype)

    def matrix(format: Format, *shape: int) -> Matrix:
        return random_matrix(format, random(*shape) * shape[-1] ** -0.5)

    for format in ("dense", "int8", "int4"):
        # Neither side is a whole number of tiles, and the last int4 group is cut short.
        biased = replace(matrix(format, 22, 272), bias=random(22))
        yield linear, (random(1, 272), biased, blank(1, 22))
        yield gated_linear, (random(1, 272), biased, "gelu_tanh", blank(1, 22), blank(1, 11))
        if biased.scales is not None:
            yield linear, (random(3, 272), biased, blank(3, 22))
            yield unpack, (blank(22, 272), biased.values, biased.scales, biased.format)
            yield embedding, (torch.tensor([21, 0, 7, 0], device=device), matrix(format, 22, 272), blank(4, 272))
    yield batch_gated_linear, (random(5, 72), matrix("dense", 48, 72), "silu", blank(5, 48), blank(5, 24))
    yield linear, (random(1, 256), replace(matrix("Q6_K", 8, 256), below=matrix("fp8", 8, 256)), blank(1, 16))

    for format, picks in (("dense", [[2, 0]]), ("int4", [[2, 0], [0, 3], [3, 2]])):
        gate_up, down = matrix(format, 4, 32, 32), matrix(format, 4, 32, 16)
        chosen, tokens = torch.tensor(picks, dtype=torch.int32, device=device), len(picks)
        weights, scratch = random(tokens, 2).float().softmax(dim=1), scratch_for(tokens, 2, gate_up, dtype, device)
        yield experts, (random(tokens, 32), gate_up, down, chosen, weights, "silu", scratch, blank(tokens, 32))

    slots = torch.tensor([3, 0, 1, 2], dtype=torch.int32, device=device)
    cached = replace(gate_up, slots=slots), replace(down, slots=slots)
    for few in (slice(1), slice(3)):
        yield experts, (random(3, 32)[few], *cached, chosen[few], weights[few], "silu", scratch, blank(3, 32)[few])

    tied = random(3, 24).round()
    chosen = torch.full((3, 4), -1, dtype=torch.int32, device=device)
    yield route, (tied, random(24), chosen, blank(3, 4).float())
