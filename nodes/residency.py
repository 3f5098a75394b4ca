"""Keeps a model under ComfyUI's memory manager: all of it on the GPU, or none."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from .comfy_internals import ModelPatcher, allows_graphs, load_whole, reserved_bytes

if TYPE_CHECKING:
    from ..engine.loading.weights import Weights
    from ..engine.request import Request
    from ..engine.vlm import Vlm


class FoveaModel(torch.nn.Module):
    """What ComfyUI takes for the model. It has no parameters, so only Weights ever moves any."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights = weights


class WholeModelPatcher(ModelPatcher):
    """Only ComfyUI's own layers can run while partly offloaded."""

    def partially_load(self, *_: Any, **__: Any) -> int:
        missing: int = self.model_size() - self.loaded_size()
        self.model.weights.to_device()
        self.model.device = self.load_device
        self.model.model_loaded_weight_memory = self.model_size()
        return missing

    def partially_unload(self, *_: Any, **__: Any) -> int:
        return 0  # so ComfyUI detaches the whole model

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # False on every repeated load, and on garbage collection
            self.model.weights.offload()
        return super().detach(unpatch_all)


# By the id of its weights, which it keeps alive: loaders that share weights must share their accounting too.
_patchers: WeakValueDictionary[int, WholeModelPatcher] = WeakValueDictionary()


def manage(vlm: Vlm, device: torch.device) -> None:
    """Tell ComfyUI about a model straight after loading, which leaves its weights on the GPU.

    `device` is in ComfyUI's spelling: to it, "mps" and "mps:0" are two devices.
    """
    patchers = [_patcher_of(weights, device) for weights in (vlm.weights, vlm.drafter) if weights]
    # ComfyUI holds patchers weakly, and its cache looks for the first attribute.
    vars(vlm).update(patcher=patchers[0], patchers=patchers)


def _patcher_of(weights: Weights, device: torch.device) -> WholeModelPatcher:
    weights.reserved_bytes, weights.allows_graphs = reserved_bytes(), allows_graphs()
    patcher = _patchers.get(id(weights))
    if patcher is None:
        patcher = WholeModelPatcher(FoveaModel(weights), device, torch.device("cpu"), size=weights.nbytes)
        _patchers[id(weights)] = patcher
        if weights.on_device:
            patcher.partially_load()  # moves nothing, and spares others an eviction
        load_whole([patcher])
    return patcher


def claim_gpu(vlm: Vlm, request: Request, count: int = 1) -> None:
    """Bring the weights back if they were offloaded, with room beside them for `count` such requests."""
    load_whole([_patchers[id(each)] for each in (vlm.weights, vlm.drafter) if each], vlm.working_bytes(request, count))
