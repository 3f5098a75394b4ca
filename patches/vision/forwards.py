"""Faster forwards for the layers of the vision encoders. Each computes what transformers' one does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...kernels.dispatch import Kernels
from ...kernels.reference.rope import qk_rope
from ..override import Override
from .qwen_positions import forward_with_positions

Attend = Callable[..., tuple[Tensor, None]]  # an attention function of transformers' registry

QWEN_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def family_of(module: nn.Module) -> str:
    return type(module).__module__.rpartition(".modeling_")[2]


def vision_forwards(model: nn.Module, kernels: Kernels, attend: Attend) -> list[Override]:
    """The modules to replace, each with its forward. Other vision encoders need only the attention registry."""
    forwards: list[Override] = []
    for module in model.modules():
        family, name = family_of(module), type(module).__name__
        if family in QWEN_FAMILIES and name.endswith("VisionAttention"):
            forwards.append((module, "forward", partial(_qwen_attention, module, kernels, attend)))
        elif family in QWEN_FAMILIES and name.endswith("PatchEmbed"):
            forwards.append((module, "forward", partial(_qwen_patch_embedding, module)))
        elif family in QWEN_FAMILIES and hasattr(module, "patch_embed"):
            forwards.append((module, "forward", partial(forward_with_positions, module)))
        elif name == "Gemma4VisionAttention":
            forwards.append((module, "forward", partial(_gemma4_attention, module, kernels, attend)))
    return forwards


def _qwen_patch_embedding(module: Any, patches: Tensor) -> Tensor:
    """Its Conv3d has one position a patch, so it is a linear layer, which no torch version or GPU runs slowly."""
    weight = module.proj.weight.flatten(1)
    return linear(patches.reshape(-1, weight.shape[1]).to(weight.dtype), weight, module.proj.bias)


def _qwen_attention(
    module: Any,
    kernels: Kernels,
    attend: Attend,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    max_seqlen: int | None = None,
    **keywords: Any,
) -> Tensor:
    """One call for all images and windows, where transformers' layer waits for the device and makes one for each."""
    tokens = len(hidden_states)
    q, k, v = module.qkv(hidden_states).view(tokens, 3, module.num_heads, -1).unbind(1)
    turned = q.new_empty(2, *q.shape)
    kernels(qk_rope, q, k, *position_embeddings, "half", "once", *turned.unbind())
    q, k = turned.transpose(1, 2).split(1)
    out, _ = attend(module, q, k, v.transpose(0, 1)[None], None, cu_seqlens, scaling=module.scaling, **keywords)
    result: Tensor = module.proj(out.reshape(tokens, -1))
    return result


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
