"""The reference unpacker of every format. It computes in float32, as the formats' own tools do."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from .compressed import plain_weights
from .layouts import GROUP, LAYOUTS, TABLES, TILE_ROWS, Format, Layout
from .planes import from_planes


def unpacked(values: Tensor, scales: Tensor, columns: int, format: Format, dtype: torch.dtype) -> Tensor:
    if format == "compressed":
        return plain_weights(values, scales).to(dtype)
    layout = LAYOUTS[format]
    codes = _codes(values, columns, format)
    if not layout.group:
        return torch.mul(codes, scales[..., None], out=codes.new_empty(codes.shape, dtype=dtype))
    if spare := -codes.shape[-1] % layout.group:
        codes = functional.pad(codes, (0, spare))
    codes = codes.unflatten(-1, (-1, layout.group))
    step, zero = _step_and_zero(scales, layout, codes.shape[-2])
    if zero is None and layout.low and not layout.table:
        zero = step * -(1 << layout.bits - 1)
    out = codes.new_empty(codes.shape, dtype=dtype)
    if zero is None:
        torch.mul(codes, step[..., None], out=out)
    else:
        torch.addcmul(zero[..., None], codes, step[..., None], out=out)
    return out.flatten(-2)[..., :columns]


def _codes(values: Tensor, columns: int, format: Format) -> Tensor:
    layout = LAYOUTS[format]
    if layout.low:
        codes = from_planes(values, columns, layout)
        if not layout.table:
            return codes
        return _table(layout.table, values.device).index_select(0, codes.int().flatten()).view(codes.shape)
    if format == "int4_tiled":
        pairs = values.view(len(values) // TILE_ROWS, -1, TILE_ROWS, GROUP // 2).transpose(1, 2)
        return torch.cat((pairs & 15, pairs >> 4), dim=-1).reshape(len(values), -1)
    if format == "int8":
        return values
    # Not every device has the fp8 type. Its fields move to a float16's places, where they read as a 256th.
    return values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16).mul_(256)


@cache
def _table(name: str, device: torch.device) -> Tensor:
    return torch.tensor(TABLES[name], dtype=torch.float32, device=device)


def _step_and_zero(scales: Tensor, layout: Layout, groups: int) -> tuple[Tensor, Tensor | None]:
    """Of each group. Without a zero, the codes are symmetric."""
    if layout.scales == "float":
        return scales, None
    if layout.scales == "step":
        return scales[..., :groups].float(), None
    if layout.scales == "affine":
        step = (scales & -256).view(torch.float32)
        return step, -(scales & 255) * step
    if layout.scales in ("centred", "step_zero"):
        step, other = scales.float().unbind(-1)
        return step, other - 8 * step if layout.scales == "centred" else other
    blocks = groups * layout.group // 256
    factors = scales[..., : 4 * blocks].view(torch.float16).float().unflatten(-1, (blocks, 2))
    multiples = scales[..., 4 * blocks :].unflatten(-1, (blocks, -1))
    if layout.scales == "k_signed":
        return (factors[..., :1] * multiples.view(torch.int8)).flatten(-2), None
    if layout.scales == "k_bytes":
        of_step, of_zero = multiples[..., ::2], multiples[..., 1::2]
    else:
        of_step, of_zero = multiples & 15, multiples >> 4
    return (factors[..., :1] * of_step).flatten(-2), (-factors[..., 1:] * of_zero).flatten(-2)
