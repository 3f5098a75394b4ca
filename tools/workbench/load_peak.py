"""The most VRAM that loading a checkpoint and writing one long caption takes."""

import gc
from pathlib import Path

import torch

from fovea_vlm.engine.request import Request
from fovea_vlm.engine.vlm import load

from .parity import noise

_TOKENS = 512


def load_peak_gib(folder: Path, precision: str) -> float:
    """The peak of torch's allocator, for the load, an image of a megapixel and 512 tokens on the fast decoder."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    vlm = load(folder, precision=precision)
    vlm.weights.model.generation_config.stop_loops = False  # a GGUF has no place to say so
    run = vlm.run([Request("Describe it.", [noise(1024, 1024)], max_tokens=_TOKENS)])
    report = run.report(list(run.in_order()))
    as_asked = precision in ("auto", report["precision"])
    if not as_asked or (report["decoder"], report["replies"][0]["tokens"]) != ("fast", _TOKENS):
        raise RuntimeError(f"This was not the work to be measured: {report}")
    return (torch.cuda.max_memory_allocated() - before) / 2**30
