"""Weights that other libraries quantised, as matrices. Each function takes a matrix or a stack, and rounds no code."""

import math

import torch
from torch import Tensor

from .layouts import AFFINE_GROUPS, LAYOUTS, Format
from .matrix import Matrix
from .packing import by_slabs
from .planes import to_planes


def from_affine(codes: Tensor, steps: Tensor, zeros: Tensor, bits: int, group: int, device: torch.device) -> Matrix:
    """weight = (code - zero) * step, as in AWQ, GPTQ and compressed-tensors.

    `codes` is uint8 with one for each weight; `steps` and `zeros` have one for each `group` columns. A float32 step
    keeps 16 bits of its mantissa, so float16 and bfloat16 steps are exact.
    """
    columns = codes.shape[-1]
    kept = max(AFFINE_GROUPS) if group >= columns else math.gcd(group, max(AFFINE_GROUPS))
    format = f"affine{bits}_{kept}"
    if format not in LAYOUTS:
        raise ValueError(f"{bits}-bit weights in groups of {group} are not supported")
    if zeros.min() < 0 or zeros.max() > 255:
        raise ValueError("a zero point lies outside 0 to 255")

    def repack(codes: Tensor, steps: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        words = steps.float().contiguous().view(torch.int32) + 128 & -256 | zeros.int()
        return to_planes(codes, LAYOUTS[format]), _regrouped(words, group, format, columns)

    return by_slabs(repack, format, columns, device, codes, steps, zeros)


def from_table(codes: Tensor, steps: Tensor, format: Format, group: int, device: torch.device) -> Matrix:
    """bitsandbytes' "nf4" or "fp4": a uint8 code for each weight, and a step (its absmax) for each `group` columns."""
    columns = codes.shape[-1]
    if group % LAYOUTS[format].group:
        raise ValueError(f"{format} in blocks of {group} is not supported")

    def repack(codes: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        return to_planes(codes, LAYOUTS[format]), _regrouped(steps.float(), group, format, columns)

    return by_slabs(repack, format, columns, device, codes, steps)


def from_rows(values: Tensor, scales: Tensor, device: torch.device) -> Matrix:
    """int8 or float8_e4m3fn values, times scales that broadcast to (..., rows)."""
    format = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}[values.dtype]
    stored = values if format == "int8" else values.view(torch.uint8)
    each_row = scales.to(device, torch.float32).expand(values.shape[:-1]).contiguous()
    return Matrix(stored.to(device, copy=True).contiguous(), values.shape[-1], each_row, format=format)


def from_fp8_blocks(values: Tensor, scales: Tensor, block: tuple[int, int], device: torch.device) -> Matrix:
    """float8_e4m3fn values, times a scale for each block of rows by columns."""
    rows, columns = values.shape[-2:]
    if block[1] % LAYOUTS["fp8_block"].group:
        raise ValueError(f"FP8 in blocks of {block[1]} columns is not supported")
    each_row = scales.to(device, torch.float32).repeat_interleave(block[0], dim=-2)[..., :rows, :]
    stored = values.view(torch.uint8).to(device, copy=True).contiguous()
    return Matrix(stored, columns, _regrouped(each_row, block[1], "fp8_block", columns), format="fp8_block")


def _regrouped(scales: Tensor, group: int, format: Format, columns: int) -> Tensor:
    """Scales of larger groups, repeated for each of the format's own."""
    return scales[..., torch.arange(0, columns, LAYOUTS[format].group, device=scales.device) // group].contiguous()
