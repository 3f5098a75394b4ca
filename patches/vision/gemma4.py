"""Gemma 4's vision encoder, with one launch for each norm and for each axis of RoPE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.dispatch import Kernels
from ...kernels.reference.norm import Norm
from ...kernels.reference.rope import qk_rope
from ..override import Attend
from .fused import normalised


def gemma4_forward(module: Any, kernels: Kernels, attend: Attend) -> Callable[..., Any] | None:
    name = type(module).__name__
    if name == "Gemma4RMSNorm" and not kernels.missing:
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon  # renamed after transformers 5.17
        return partial(normalised, kernels, Norm(getattr(module, "weight", None), eps, "round_last"))
    return partial(_gemma4_attention, module, kernels, attend) if name == "Gemma4VisionAttention" else None


def _gemma4_attention(
    module: Any,
    kernels: Kernels,
    attend: Attend,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    shape = (*hidden_states.shape[:2], -1, module.head_dim)
    q = module.q_norm(module.q_proj(hidden_states).view(shape))
    k = module.k_norm(module.k_proj(hidden_states).view(shape))
    v = module.v_norm(module.v_proj(hidden_states).view(shape))
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    # Each half of a head turns by one axis of the image, as a head of its own.
    halves = (tensor.flatten(0, 1).chunk(2, -1) for tensor in (q, k, *position_embeddings, q_out, k_out))
    for q_half, k_half, cos, sin, q_turned, k_turned in zip(*halves, strict=True):
        kernels(qk_rope, q_half, k_half, cos, sin, "half", "each", q_turned, k_turned)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q_out, k_out, v))
    out, _ = attend(module, q, k, v, attention_mask, scaling=module.scaling, **keywords)
    return module.o_proj(out.flatten(2)), None
