"""How many rows fit beside the weights. Imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from ..loading.weights import Weights

MOST_ROWS = 128
MOST_CPU_ROWS = 8
_BLOCK = 256
_WITH_VRAM = "cuda", "xpu"
_ENCODER_BYTES = 256 * 2**20  # the vision encoder's activations for one group of images


def capacity_for(tokens: int) -> int:
    return -(-tokens // _BLOCK) * _BLOCK


def most_rows(device: torch.device, wanted: int) -> int:
    return min(wanted, MOST_ROWS if device.type in _WITH_VRAM else MOST_CPU_ROWS)


def step_bytes(weights: Weights, tokens: int) -> int:
    """What a step of so many tokens needs beside the KV cache: the layers' buffers, the images' features, scratch."""
    return _ENCODER_BYTES + 40 * tokens * weights.dtype.itemsize * weights.model.config.get_text_config().hidden_size


def free_bytes(weights: Weights, with_allocators: bool = True) -> int:
    """Less ComfyUI's reserve, or a tenth: on Windows a full GPU does not fail, it spills to host memory and crawls."""
    gpu, device = torch.get_device_module(weights.device), weights.device
    free = gpu.mem_get_info(device)[0]
    if with_allocators:
        free += gpu.memory_reserved(device) - gpu.memory_allocated(device)
    return int(free - max(weights.reserved_bytes, free // 10))


def rows_for(weights: Weights, wanted: int, row_bytes: int, beside: int) -> int:
    """What the allocator cannot give back lies in holes between other tensors. No KV cache fits there.

    The vision encoder's small tensors may, and on a GPU of 8 GB that is worth a row.
    """
    if weights.device.type not in _WITH_VRAM:
        return wanted
    if free_bytes(weights, with_allocators=False) < wanted * row_bytes + beside:
        release_memory(weights.device)
    usable = min(free_bytes(weights), free_bytes(weights, with_allocators=False) + _ENCODER_BYTES)
    return max(1, min(wanted, (usable - beside) // row_bytes))


def spare_bytes(weights: Weights, beside: int) -> int:
    return free_bytes(weights) - beside if weights.device.type in _WITH_VRAM else 0


def prefix_room(weights: Weights, held: int) -> int:
    """The prefix cache takes only what a step leaves over."""
    return held + max(0, free_bytes(weights) - _ENCODER_BYTES) if weights.device.type in _WITH_VRAM else 2**62


def release_memory(device: torch.device) -> None:
    if device.type in _WITH_VRAM:
        torch.get_device_module(device).empty_cache()
