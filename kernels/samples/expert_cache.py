"""Inputs for the cache of experts."""

import torch

from ..reference.expert_cache import assign_slots, fetch_experts
from . import Samples, makers


def samples(device: torch.device, dtype: torch.dtype) -> Samples:
    random, _ = makers(device, torch.float32)

    def integers(rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.int32, device=device)

    slots = integers([[0, -1, 1, -1, 2, 3], [-1, -1, 4, -1, -1, -1], [5, -1, -1, 6, -1, 7]])
    uses = integers([[900, 0, 7, 1, 7, 300], [5, 0, 2, 129, 128, 0], [7, 9, 0, 3, 0, 5000]])
    for picks in ([[2, 5, 0]], [[2]], [[1, 3], [0, 1], *[[1, 2]] * 17, [4, 5]]):
        yield assign_slots, (integers(picks), slots, uses, 1, integers([[9] * 7, [40] * 7]))

    host, held = ([random(rows, width).view(torch.uint8) for width in (4100, 12, 2048, 1)] for rows in (4, 3))
    host = [part.cpu().pin_memory() if device.type == "cuda" else part for part in host]
    yield fetch_experts, (integers([[2, 3, 1, 0, 0], [0, 0, 2, 1, 1]]), *host, *held)
