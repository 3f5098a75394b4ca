"""What one compiled variant is made for. Lengths, strides and the kind of span are not in it."""

from dataclasses import dataclass
from functools import cache

HEAD_DIMS, VISION_HEAD_DIMS = (128, 256), (72, 80)
HOPPER, BLACKWELL = (90,), (100, 103)  # RTX 50 has neither wgmma nor tcgen05


@dataclass(frozen=True, eq=False)  # made once for each variant, and hashed at every launch
class Shape:
    kv_heads: int
    group: int
    dim: int
    consumers: int  # warpgroups that do the softmax
    rows: int  # of each consumer
    keys: int
    stages: int
    tensor_memory: bool


@cache
def shape_for(sm: int, kv_heads: int, group: int, dim: int, key_mask: bool) -> Shape:
    """Two stages of K and V, with Q, fill most of the shared memory."""
    consumers, rows = (1, 128) if sm in BLACKWELL else (2, 64)
    # On Blackwell a thread holds a whole row, and 128 scores beside their mask would spill.
    keys = 64 if key_mask and sm in BLACKWELL else 16384 // dim
    return Shape(kv_heads, group, dim, consumers, rows, keys, 2, sm in BLACKWELL)


@cache
def vision_shape(kv_heads: int, group: int, dim: int) -> Shape:
    """Four consumers have the registers for 64 keys at a time, and beat two or three with 128."""
    return Shape(kv_heads, group, dim, consumers=4, rows=64, keys=64, stages=6, tensor_memory=False)
