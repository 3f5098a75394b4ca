"""How many rows fit beside the weights. Imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from ..loading.weights import Weights

MOST_ROWS = 64
MOST_CPU_ROWS = 8
_BLOCK = 256
_ENCODER_BYTES = 256 * 2**20  # the vision encoder's activations for one group of images


def capacity_for(tokens: int) -> int:
    return -(-tokens // _BLOCK) * _BLOCK


def most_rows(device: torch.device, wanted: int) -> int:
    return min(wanted, MOST_ROWS if device.type == "cuda" else MOST_CPU_ROWS)


def step_bytes(weights: Weights, tokens: int) -> int:
    """What a step of so many tokens needs beside the KV cache: the layers' buffers, the images' features, scratch."""
    return _ENCODER_BYTES + 40 * tokens * weights.dtype.itemsize * weights.model.config.get_text_config().hidden_size


def free_bytes(device: torch.device) -> int:
    """With a tenth kept back: on Windows a full GPU does not fail, it spills to host memory and crawls."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.9 * (torch.cuda.mem_get_info(device)[0] + idle))


def rows_for(device: torch.device, wanted: int, row_bytes: int, beside: int) -> int:
    if device.type != "cuda" or wanted == 1:
        return wanted
    return max(1, min(wanted, (free_bytes(device) - beside) // row_bytes))


def prefix_room(device: torch.device, held: int) -> int:
    """The prefix cache takes only what a step leaves over."""
    return 2**62 if device.type != "cuda" else held + max(0, free_bytes(device) - _ENCODER_BYTES)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
