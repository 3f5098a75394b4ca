"""Launches the warp-specialised kernel."""

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...profiles.attention_tiles import Profile
from ...profiles.gpu import describe
from ...reference.attention import Mask
from ...triton.attention import aligned, for_each_row, row_strides, spans_for
from .kernel import fmha
from .shape import BLACKWELL, HEAD_DIMS, HOPPER, shape_for

_TILES = NVMMASharedLayout(128, element_bitwidth=16, rank=4)
# Up to here the KV heads take turns, which evens out the last wave. Beyond, one at a time keeps K and V in the L2.
_FEW_QUERIES = 4096


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than the launch, and `aligned` has seen to what they check."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Mask,
    sinks: Tensor | None,
    profile: Profile,
    out: Tensor | None = None,
) -> Tensor:
    """As the generic kernel's launcher. The tiles are part of the design, so `profile` is not read."""
    gpu, (batch, heads, queries, dim), (_, kv_heads, keys, _) = describe(q.device), q.shape, k.shape
    if gpu.sm not in HOPPER + BLACKWELL or dim not in HEAD_DIMS or not keys:  # another GPU would abort the compiler
        raise ValueError(f"the kernel has no form for {keys} keys with heads of {dim} on {gpu.arch}")
    q, k, v = aligned(q), aligned(k), aligned(v)
    shape = shape_for(gpu.sm, kv_heads, heads // kv_heads, dim, mask.keys is not None)
    together = kv_heads if queries <= _FEW_QUERIES else 1
    sources = (Descriptor(x, x.shape, x.stride(), [1, 1, shape.keys, dim], _TILES) for x in (k, v))
    spans = spans_for(mask, batch, q.device)
    out = q.new_empty((batch, queries, heads, dim)) if out is None else out
    blocks = -(-queries * shape.group // (shape.consumers * shape.rows))
    fmha(
        (blocks * together, kv_heads // together, batch),
        (q, *sources, out, spans, for_each_row(mask.keys, batch), for_each_row(sinks, heads)),
        (*row_strides(q), queries, keys, *mask.band(queries, keys), int(mask.spans is not None), float(scale)),
        (shape,),
        num_warps=4,
        launch_pdl=True,
    )
    return out
