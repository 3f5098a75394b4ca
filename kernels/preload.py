"""CUDA loads each of torch's kernels at its first launch, which for those of a first answer takes half a second."""

from functools import cache

import torch
from torch.nn import functional

from .reference.activation import gated
from .reference.norm import add_norm, rms_norm
from .reference.rope_cache import rope_cache
from .reference.sample import sample
from .samples.compression import round_trip
from .samples.step import samples
from .self_check import self_check

# No matrix product: on another thread it would get a cuBLAS workspace of its own, which is never freed.
_REHEARSED = rms_norm, add_norm, gated, rope_cache, sample


@cache
@torch.inference_mode()
def preload_torch_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Launches what the self-checks and transformers' forward will, for a thread that has time to spare."""
    for reference, arguments in samples(device, dtype):
        if reference in _REHEARSED:
            self_check(reference, reference, *arguments)
    for reference, arguments in round_trip(device) if dtype == torch.bfloat16 else ():
        self_check(reference, reference, *arguments)
    x = functional.embedding(torch.arange(24, device=device), torch.ones(24, 64, dtype=dtype, device=device))
    x.float().cos().sin().pow(2).softmax(-1).mean(-1).rsqrt().sum()
