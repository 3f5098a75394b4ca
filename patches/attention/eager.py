"""The model's own eager attention: the reference, and the one path that honours whatever a layer passes."""

import inspect
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ...errors import FoveaError
from ...kernels.profiles.attention_tiles import fmha_profile
from ...kernels.reference.attention import attention
from .contract import AttentionCall, Operands, by_segment
from .masks import causal_mask


class Eager:
    name = "eager"
    tolerance: float | None = None

    def declines(self, call: AttentionCall) -> str | None:
        return None

    def run(self, call: AttentionCall, operands: Operands) -> Tensor:
        q, k, v = operands[:3]
        if operands.module is None:  # the fast decoder's own layers
            return attention(q, k, v, operands.scale, operands.sight.mask, None, fmha_profile(call.gpu))
        layer: type = type(operands.module)
        own = _own_eager(layer)
        mask = operands.model_mask
        if mask is None and call.mask == "causal":
            mask = causal_mask(q.shape[2], k.shape[2], q.device)
        if mask is not None and mask.dtype == torch.bool:
            mask = q.new_zeros(()).where(mask, torch.finfo(q.dtype).min)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return own(operands.module, q, k, v, mask, **operands.keywords)[0]

        return by_segment(attend, operands) if call.mask == "packed" else attend(q, k, v)


@cache
def _own_eager(layer: type) -> Callable[..., tuple[Tensor, ...]]:
    """The function that the layer names as its default. A model may have one for text and another for vision."""
    for owner in layer.__mro__:
        if "forward" not in vars(owner):
            continue
        forward = inspect.unwrap(vars(owner)["forward"])
        for name in (*forward.__code__.co_names, "eager_attention_forward"):
            if "eager" in name and name in forward.__globals__:
                function: Callable[..., tuple[Tensor, ...]] = forward.__globals__[name]
                return function
    raise FoveaError(f"transformers has no eager attention for {layer.__name__}. Set attention to sdpa.")
