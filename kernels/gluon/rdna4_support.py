"""Which calls the RDNA4 kernel takes. This file needs no Triton."""

from functools import cache
from importlib import import_module

import torch

from ..profiles.attention_tiles import unsupported
from ..profiles.gpu import Gpu

HEAD_DIMS = (64, 72, 80)
# gfx1250 shares the prefix, but has other matrix instructions.
_ARCHES = ("gfx1200", "gfx1201")


def declines(gpu: Gpu, dtype: torch.dtype, head_dim: int, *, holes: bool = False, sinks: bool = False) -> str | None:
    """Why the kernel cannot serve this, or None. `holes` says that the mask has `keys`."""
    if gpu.arch not in _ARCHES:
        return f"the kernel is made for RDNA4 ({', '.join(_ARCHES)}), and this is {gpu.arch or gpu.name}"
    if head_dim not in HEAD_DIMS:
        return f"the kernel takes head dims {', '.join(map(str, HEAD_DIMS))}, and this is {head_dim}"
    if holes:
        return "the mask is not one run of keys for each query"
    if sinks:
        return "the kernel takes no attention sinks"
    return unsupported(gpu, dtype, head_dim) or _gluon_problem()


@cache
def _gluon_problem() -> str | None:
    try:
        import_module(".rdna4_kernel", __package__)
    except Exception as error:  # Gluon is experimental: a release may lack it, or change what the layouts take
        return f"this Triton's Gluon cannot load the kernel ({type(error).__name__}: {error})"
    return None
