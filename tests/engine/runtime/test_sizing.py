from types import SimpleNamespace

import pytest
import torch

from fovea_vlm.engine.runtime import sizing

MIB = 2**20


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(
    ("free", "reserve", "rows"), [(100, 0, 1), (3000, 0, 9), (3000, 700, 7), (3000, 2000, 1), (60000, 700, 128)]
)
def test_the_batch_follows_free_memory_inside_comfyuis_reserve(monkeypatch, kind, free, reserve, rows):
    gpu = getattr(torch, kind)
    monkeypatch.setattr(gpu, "mem_get_info", lambda _: ((free - 50) * MIB, 0))
    monkeypatch.setattr(gpu, "memory_reserved", lambda _: 5050 * MIB)
    monkeypatch.setattr(gpu, "memory_allocated", lambda _: 5000 * MIB)
    weights = SimpleNamespace(device=torch.device(kind), reserved_bytes=reserve * MIB)
    assert sizing.rows_for(weights, sizing.most_rows(weights.device, 1000), 200 * MIB, 768 * MIB) == rows
