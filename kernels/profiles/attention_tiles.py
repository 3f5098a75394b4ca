"""Tile sizes for the attention kernels, by architecture. Nothing is tuned on a user's machine.

The sm_90 entries were timed on Hopper. The others were chosen from the compiler's output, to fit
the GPU's shared memory and registers.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from .gpu import Gpu

HEAD_DIMS = (64, 72, 80, 128, 256, 512)


class Tile(NamedTuple):
    rows: int  # queries, counting each head of a group
    keys: int  # at most 128: see `steps_length`
    warps: int
    stages: int
    value_parts: int = 1  # a head too wide for the registers is shared among this many programs


@dataclass(frozen=True)
class Profile:
    table: str  # a key of TABLES
    descriptors: bool = False  # K and V come through tensor descriptors (TMA) instead of pointers


def _table(*tiles: tuple[int, ...]) -> dict[int, Tile]:
    h64, h72, *wider = (Tile(*tile) for tile in tiles)
    return dict(zip(HEAD_DIMS, (h64, h72, h72, *wider), strict=True))


# fmt: off
TABLES = {
    #                head 64            72 and 80          128                256                512
    "gfx9":   _table((128, 32, 4, 1),   (128, 32, 4, 1),   (128, 32, 4, 1),   (64, 32, 4, 1),    (64, 16, 4, 1, 2)),
    "gfx11":  _table((128, 32, 8, 1),   (64, 16, 4, 1),    (128, 16, 8, 1),   (64, 16, 4, 1, 2), (16, 16, 4, 1, 2)),
    "gfx12":  _table((128, 32, 8, 1),   (128, 32, 8, 1),   (128, 32, 8, 1),   (64, 16, 4, 1, 2), (16, 16, 4, 1, 2)),
    "sm_75":  _table((32, 32, 4, 1),    (32, 32, 4, 1),    (16, 32, 4, 1),    (16, 16, 4, 1),    (16, 16, 8, 1, 4)),
    "sm_80":  _table((128, 64, 8, 3),   (128, 64, 8, 3),   (128, 64, 8, 3),   (128, 32, 8, 2),   (64, 32, 4, 2, 2)),
    "sm_86":  _table((128, 64, 8, 3),   (128, 64, 8, 3),   (128, 64, 8, 2),   (64, 32, 4, 2),    (32, 16, 4, 2, 2)),
    "sm_90":  _table((64, 128, 4, 3),   (128, 64, 4, 3),   (64, 64, 4, 3),    (128, 64, 8, 2),   (128, 32, 8, 2, 2)),
    "sm_100": _table((128, 64, 4, 3),   (128, 64, 4, 3),   (128, 64, 8, 2),   (128, 64, 8, 2),   (64, 32, 8, 2, 2)),
    "sm_120": _table((128, 64, 8, 3),   (128, 64, 8, 3),   (128, 64, 8, 2),   (64, 32, 4, 2),    (32, 16, 4, 2, 2)),
}
_HOPPER_INT8 = _table((64, 128, 4, 2), (64, 128, 4, 2), (64, 128, 4, 2), (64, 64, 4, 2), (128, 64, 8, 2, 2))
# fmt: on


def _table_name(gpu: Gpu) -> str | None:
    if gpu.vendor == "amd":
        return next((name for name in ("gfx9", "gfx11", "gfx12") if gpu.arch.startswith(name)), None)
    if gpu.sm < 75:
        return None
    # GPUs not named here take the table that asks least of shared memory and needs no special instruction.
    named = {75: "sm_75", 80: "sm_80", 90: "sm_90", 100: "sm_100", 103: "sm_100", 120: "sm_120", 121: "sm_120"}
    return named.get(gpu.sm, "sm_86")


@cache
def vision_profile(gpu: Gpu) -> Profile:
    """`rdna4_h72`: this GPU's tiles, with pointer loads."""
    return Profile(_table_name(gpu) or "sm_75")


@cache
def fmha_profile(gpu: Gpu) -> Profile:
    """`blackwell_fmha`: this GPU's tiles, with descriptors where it has the hardware for them."""
    return Profile(vision_profile(gpu).table, descriptors=gpu.sm >= 90)


def unsupported(gpu: Gpu, dtype: torch.dtype, head_dim: int, int8: bool = False) -> str | None:
    """Why the many-query kernels cannot serve this, or None."""
    if _table_name(gpu) is None:
        return f"there are no attention tiles for {gpu.arch or gpu.name}"
    if dtype not in (torch.float16, torch.bfloat16):
        return f"the kernel takes fp16 and bf16, and this is {str(dtype).removeprefix('torch.')}"
    if dtype == torch.bfloat16 and not gpu.bf16:
        return f"{gpu.arch} has no bf16"
    if int8 and gpu.sm == 75:
        return "Triton has no INT8 matrix product for sm_75"
    if head_dim not in HEAD_DIMS:
        return f"the kernel takes head dims {', '.join(map(str, HEAD_DIMS))}, and this is {head_dim}"
    return None


def tile_for(profile: Profile, head_dim: int, int8: bool) -> Tile:
    return (_HOPPER_INT8 if int8 and profile.table == "sm_90" else TABLES[profile.table])[head_dim]


def always_masks(profile: Profile, head_dim: int) -> bool:
    """Whether to mask every tile, and not only those at the edge of a span.

    A branch between the two products hides from Triton that one feeds the other. It then splits the warps by keys as
    well as by rows, and the softmax weights cross shared memory. Hopper's tiles are split by rows either way, and
    NVIDIA's for wider heads are not split by rows either way, so those keep the branch.
    """
    return profile.table.startswith("gfx") or (profile.table != "sm_90" and head_dim <= 128)


def step_tile(gpu: Gpu, head_bytes: int) -> tuple[int, int]:
    """Keys and stages for one-token attention. It is bound by memory, so the bytes of a head decide."""
    return max(16, min(64, 16384 // head_bytes)), 3 if gpu.sm >= 80 and head_bytes <= 1024 else 1
