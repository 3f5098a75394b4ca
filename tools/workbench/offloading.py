"""Loads a small model as if it were larger than VRAM, on the CPU too."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fovea_vlm.engine.loading import load, precision
from fovea_vlm.engine.loading.formats import ALONE, Companions
from fovea_vlm.engine.loading.offload import offload_for
from fovea_vlm.engine.loading.weights import Weights
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.runtime import expert_room
from fovea_vlm.engine.vlm import Vlm


def offloaded(path: Path, device: torch.device, share: float, companions: Companions = ALONE) -> Weights:
    """With room for all but that share of the weights that could leave the device, in int4 or as they are stored."""
    asked = "auto" if path.suffix == ".gguf" else "int4"
    whole = precision.plan(path, asked, device, None, companions)
    if device.type == "cuda":  # its embedding tables go first
        options = precision._Sizes(whole.architecture, device).options(whole.precision)
        whole = [option for option in options if not option.has_coarse_head][-1]
    sizes = {name: size for name, size in whole.sizes.items() if name in whole.bits or name in whole.kept}
    movable = sum(size for name, size in sizes.items() if ".layers." in name)
    offload = offload_for(sizes, int(share * movable), 2**60)
    assert offload
    split = precision.with_offload(whole, offload)
    with patch.object(load, "plan_for", lambda *_: split), patch.object(load, "_loaded", {}):
        return load.load_weights(path, name=path.name, precision=asked, device=device, companions=companions)


def expert_room_of(nbytes: int) -> Any:
    """For the next cache of experts that is made."""
    return patch.object(expert_room.sizing, "spare_bytes", lambda *_: nbytes)


def logits_of(vlm: Vlm, requests: list[Request]) -> tuple[Tensor, dict[str, Any]]:
    """Behind every token of every answer; and the run's report."""
    found: list[Tensor] = []
    run = vlm.run(requests, reuse_features=False, inspect=lambda _, row: found.append(row.clone()))
    report = run.report(list(run.in_order()))
    return torch.stack(found).cpu(), report


def expert_cache_of(weights: Weights) -> Any:
    (resident,) = weights.resident.values()
    return resident.experts._cache
