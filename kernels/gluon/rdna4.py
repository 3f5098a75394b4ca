"""Launches the RDNA4 attention kernel. Import this once `rdna4_support.declines` has given no reason."""

from torch import Tensor

from ..profiles.attention_tiles import Profile
from ..profiles.gpu import describe
from ..reference.attention import Mask
from ..triton.attention import aligned, row_strides, spans_for
from .rdna4_kernel import ROWS, WAVES, rdna4_flash
from .rdna4_support import declines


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
    batch, heads, queries, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    if reason := declines(describe(q.device), q.dtype, dim, holes=mask.keys is not None, sinks=sinks is not None):
        raise ValueError(reason)
    if not keys:
        raise ValueError("attention needs at least one key")  # the first tile is fetched whatever the spans say
    q, k, v = aligned(q), aligned(k), aligned(v)
    out = q.new_empty((batch, queries, heads, dim)) if out is None else out
    strides = *row_strides(q), *row_strides(k), *row_strides(v)
    sight = *mask.band(queries, keys), int(mask.spans is not None)
    rdna4_flash(
        (-(-queries // ROWS.value), heads, batch),
        (q, k, v, out, spans_for(mask, batch, q.device)),
        (*strides, heads // kv_heads, queries, keys, *sight, float(scale)),
        (dim,),
        num_warps=WAVES,
        waves_per_eu=8,  # allows 192 VGPRs. Aiming at fewer, LLVM waits for each LDS read before it starts the next
    )
    return out
