"""Which calls the RDNA4 kernel takes. This file needs no Triton."""

import torch

from ..profiles.attention_tiles import unsupported
from ..profiles.gpu import Gpu
from .availability import gluon_problem

HEAD_DIMS = (64, 72, 80)
# gfx1250 shares the prefix, but has other matrix instructions.
ARCHES = ("gfx1200", "gfx1201")


def declines(gpu: Gpu, dtype: torch.dtype, head_dim: int, *, holes: bool = False, sinks: bool = False) -> str | None:
    """Why the kernel cannot serve this, or None. `holes` says that the mask has `keys`."""
    if gpu.arch not in ARCHES:
        return f"the kernel is made for RDNA4 ({', '.join(ARCHES)}), and this is {gpu.arch or gpu.name}"
    if head_dim not in HEAD_DIMS:
        return f"the kernel takes head dims {', '.join(map(str, HEAD_DIMS))}, and this is {head_dim}"
    if holes:
        return "the mask is not one run of keys for each query"
    if sinks:
        return "the kernel takes no attention sinks"
    return unsupported(gpu, dtype, head_dim) or gluon_problem("rdna4_kernel")
