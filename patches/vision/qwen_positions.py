"""The patch positions of a Qwen vision encoder, worked out on the host once for each image size.

transformers' vision encoder spends over a hundred small launches and several waits on them, with the GPU idle.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils

_Interpolation = tuple[int, str, bool]  # the side of the learned position table, and how it is resampled


def forward_with_positions(encoder: Any, hidden_states: Tensor, grid_thw: Tensor, **keywords: Any) -> Any:
    """Call transformers' vision encoder with the keywords that it accepts in place of computing them."""
    grids = grid_thw.cpu()
    interpolation = None
    if hasattr(encoder, "pos_embed"):
        interpolation = (encoder.num_grid_per_side, encoder.interpolation_mode, encoder.interpolation_align_corners)
    frames = [
        _frame_positions(height, width, encoder.spatial_merge_size, interpolation)
        for count, height, width in grids.tolist()
        for _ in range(count)
    ]
    positions = {
        name: torch.cat([frame[name] for frame in frames]).to(hidden_states.device, non_blocking=True)
        for name in frames[0]
    }
    positions["cu_seqlens"] = vision_utils.get_vision_cu_seqlens(grids)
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
