from types import SimpleNamespace

import pytest
import torch

from fovea_vlm.engine.runtime import sizing

MIB = 2**20


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(
    ("free", "holes", "reserve", "rows"),
    [
        (100, 0, 0, 1),
        (3000, 0, 0, 9),
        (3000, 0, 700, 7),
        (3000, 0, 2000, 1),
        (70000, 0, 700, 128),
        (1400, 0, 400, 1),
        (1400, 200, 400, 2),
        (1400, 1500, 400, 2),  # holes count for the vision encoder's share at most
        (100, 1500, 0, 1),
        (3000, 1500, 0, 10),
        (3000, 1500, 700, 8),
        (3000, 1500, 2000, 2),
        (70000, 1500, 700, 128),
    ],
)
def test_the_batch_follows_free_memory_inside_comfyuis_reserve(monkeypatch, kind, free, holes, reserve, rows):
    gpu = getattr(torch, kind)
    cached = [free // 2]
    monkeypatch.setattr(gpu, "empty_cache", cached.clear)
    monkeypatch.setattr(gpu, "mem_get_info", lambda _: ((free - sum(cached)) * MIB, 0))
    monkeypatch.setattr(gpu, "memory_reserved", lambda _: (5000 + sum(cached) + holes) * MIB)
    monkeypatch.setattr(gpu, "memory_allocated", lambda _: 5000 * MIB)
    weights = SimpleNamespace(device=torch.device(kind), reserved_bytes=reserve * MIB)
    assert sizing.rows_for(weights, sizing.most_rows(weights.device, 1000), 200 * MIB, 768 * MIB) == rows
    assert bool(cached) == (rows == 128), "the allocator is emptied only when memory is short"
