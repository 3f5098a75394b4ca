"""What a backend is asked, and what it must offer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ...journal import Phase
from ...kernels.profiles.gpu import Gpu
from .masks import MaskKind, PackedSight, Sight

# cuDNN spends about 60 ms on planning for each new length, so it is kept for calls with this many queries.
LONG_TEXT = 4096  # from here on it is torch's fastest kernel on Hopper
LONG_VISION = 16384  # image sizes vary more, and from here on one pass repays the plan
# From here on Hopper's warp-specialised kernel is enough ahead of the generic one to be worth compiling.
MANY_KEYS, SOME_QUERIES = 4096, 256
# Likewise for vision encoders: more patches than one image of a megapixel has, each of which sees so many.
MANY_PATCHES, WIDE_SIGHT = 6144, 2048


class AttentionCall(NamedTuple):
    """All that the choice of a backend depends on. It holds no tensor and no length, so the choice is cached on it."""

    gpu: Gpu
    phase: Phase
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    mask: MaskKind = "none"  # a sliding window comes as spans
    one_query: bool = False
    square: bool = True  # as many queries as keys
    whole_tiles: bool = False  # the keys are a multiple of 64
    long: bool = False
    many_keys: bool = False  # and some queries
    many_patches: bool = False
    sinks: bool = False
    extras: tuple[str, ...] = ()  # what only the model's own eager attention honours, such as a softcap

    @property
    def plain(self) -> bool:
        """Whether torch's flash and cuDNN kernels take it as it is."""
        unmasked = self.mask == "none" or (self.mask == "causal" and self.square)
        return unmasked and self.head_dim <= 256 and not self.sinks


class Operands(NamedTuple):
    q: Tensor  # (B, H, Q, D)
    k: Tensor  # (B, Hkv, K, D), and v likewise. These may be the cache itself: no backend writes to them.
    v: Tensor
    scale: float
    sight: Sight
    model_mask: Tensor | None = None  # the mask as the model passed it
    sinks: Tensor | None = None
    module: nn.Module | None = None  # the model's attention layer, and the keywords that it passed
    keywords: Mapping[str, Any] = {}
    out: Tensor | None = None  # contiguous. A backend may put its result there, which spares the caller a copy

    @property
    def boolean_mask(self) -> Tensor:
        """Or the model's additive one."""
        q, k = self.q, self.k
        return self.sight.dense(q.shape[2], k.shape[2], q.device) if self.model_mask is None else self.model_mask


class Backend(Protocol):
    name: str  # as the report counts it
    tolerance: float | None  # relative error allowed in its self-check beyond rounding; None for the reference itself

    def declines(self, call: AttentionCall) -> str | None:
        """Why it cannot give this call's exact meaning, or None."""

    def run(self, call: AttentionCall, operands: Operands) -> Tensor:
        """(B, Q, H, D)"""


def unhonoured(call: AttentionCall) -> str | None:
    return f"it does not honour {', '.join(call.extras)}" if call.extras else None


def by_segment(attend: Callable[[Tensor, Tensor, Tensor], Tensor], operands: Operands) -> Tensor:
    """Serve a packed call with a function that knows only batches: (B, H, S, D) three times -> (B, S, H, D)."""
    assert isinstance(operands.sight, PackedSight)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in operands[:3])  # (T, H, D)
    out = q.new_empty(q.shape)
    for tokens in operands.sight.batches:
        if isinstance(tokens, slice):
            out[tokens] = attend(*(tensor[None, tokens].transpose(1, 2) for tensor in (q, k, v)))[0]
        else:
            out[tokens] = attend(*(tensor[tokens].transpose(1, 2) for tensor in (q, k, v)))
    return out[None]
