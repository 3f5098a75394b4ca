"""Launches Hopper's kernel for vision encoders, and the generic one for the rows that it gives up."""

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout

from ...profiles.attention_tiles import Profile, vision_profile
from ...profiles.gpu import describe
from ...reference.attention import Mask
from ...triton.attention import aligned, launch, row_strides, spans_for
from .attention import Descriptor
from .shape import HOPPER, VISION_HEAD_DIMS, vision_shape
from .vision_kernel import MAIN, TAIL, vision_fmha

_PARTS = {width.value: NVMMASharedLayout(2 * width.value, element_bitwidth=16, rank=4) for width in (MAIN, TAIL)}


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
    """As the generic kernel's launcher, for bf16 without sinks or a key mask."""
    q, k, v = aligned(q), aligned(k), aligned(v)
    if sinks is not None:
        raise ValueError("the kernel has no form with sinks")
    out = first_pass(q, k, v, scale, mask, out)
    # Pointers, since descriptors take longer to launch, and nearly every program ends at once.
    return launch(q, k, None, v, scale, mask, None, vision_profile(describe(q.device)), out, only_nan=True)


def first_pass(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask, out: Tensor | None = None) -> Tensor:
    """Each row is right, or NaN."""
    gpu, (batch, heads, queries, dim), (_, kv_heads, keys, _) = describe(q.device), q.shape, k.shape
    if gpu.sm not in HOPPER or dim not in VISION_HEAD_DIMS or not keys or mask.keys is not None:
        raise ValueError(f"the kernel has no form for this mask over {keys} keys with heads of {dim} on {gpu.arch}")
    shape = vision_shape(kv_heads, heads // kv_heads, dim)
    sources = (
        Descriptor(x, x.shape, x.stride(), [1, 1, shape.keys, width], layout)
        for x in (k, v)
        for width, layout in _PARTS.items()
    )
    out = q.new_empty((batch, queries, heads, dim)) if out is None else out
    vision_fmha(
        (-(-queries * shape.group // (shape.consumers * shape.rows)), kv_heads, batch),
        (q, *sources, out, spans_for(mask, batch, q.device)),
        (*row_strides(q), queries, keys, *mask.band(queries, keys), int(mask.spans is not None), float(scale)),
        (shape,),
        num_warps=4,
        launch_pdl=True,
    )
    return out
