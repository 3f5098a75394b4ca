"""Faster forwards for Qwen's vision encoders. Each computes what transformers' one does."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...kernels.dispatch import Kernels
from ...kernels.reference.rope import qk_rope
from ...kernels.transfer import upload
from ..override import Attend, overridden
from ..transformers_internals import vision_utils
from .fused import aligned_mlp, gelu_mlp
from .qwen_blocks import Blocks

_Interpolation = tuple[int, str, bool]  # the side of the learned position table, and how it is resampled


def qwen_forward(module: Any, kernels: Kernels, attend: Attend) -> Callable[..., Any] | None:
    if type(module).__name__.endswith("VisionAttention"):
        return partial(_qwen_attention, module, kernels, attend)
    if type(module).__name__.endswith("PatchEmbed"):
        return partial(_qwen_patch_embedding, module)
    if type(module).__name__.endswith("VisionMLP") and hasattr(module, "linear_fc1"):
        return gelu_mlp(module.linear_fc1, module.act_fn, module.linear_fc2, kernels.device)
    if hasattr(module, "gate_proj"):
        return aligned_mlp(module, kernels)
    if hasattr(module, "patch_embed"):
        return partial(_qwen_encoder, module, None if kernels.missing else Blocks(module.blocks, kernels, attend))
    return None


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
    del q, k, v, turned  # or the projection would be the encoder's peak of memory
    result: Tensor = module.proj(out.reshape(tokens, -1))
    return result


def _qwen_encoder(encoder: Any, blocks: Blocks | None, hidden_states: Tensor, grid_thw: Tensor, **keywords: Any) -> Any:
    """Hands the encoder its patch positions, which it would spend over a hundred launches and several waits on."""
    grids = grid_thw.cpu()
    interpolation = None
    if hasattr(encoder, "pos_embed"):
        interpolation = (encoder.num_grid_per_side, encoder.interpolation_mode, encoder.interpolation_align_corners)
    frames = [
        _frame_positions(height, width, encoder.spatial_merge_size, interpolation)
        for count, height, width in grids.tolist()
        for _ in range(count)
    ]
    positions = {name: upload(torch.cat([frame[name] for frame in frames]), hidden_states.device) for name in frames[0]}
    positions["cu_seqlens"] = vision_utils.get_vision_cu_seqlens(grids)
    with overridden(blocks.for_one_pass() if blocks else ()):
        return type(encoder).forward(encoder, hidden_states, grid_thw, **(positions | keywords))


@lru_cache(maxsize=32)
def _frame_positions(height: int, width: int, merge: int, interpolation: _Interpolation | None) -> dict[str, Tensor]:
    grid = torch.tensor([[1, height, width]], device="cpu")
    positions = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    if interpolation:
        side, mode, align_corners = interpolation
        positions["interp_indices"], positions["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grid, num_grid_per_side=side, mode=mode, align_corners=align_corners, spatial_merge_size=merge
            )
        )
    return positions
