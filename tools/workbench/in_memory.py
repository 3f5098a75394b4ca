"""Quantises a model that was built in memory, which the loader never does."""

import torch
from torch import nn

from fovea_vlm.kernels.dispatch import Kernels
from fovea_vlm.patches.quantised.quantise import bits_by_weight, install, quantise


@torch.no_grad()
def quantise_model(model: nn.Module, precision: str, kernels: Kernels) -> None:
    """Quantise a model that is already in memory, to the format that the loader makes."""
    bits = bits_by_weight(model, precision)
    tied: dict[int, list[str]] = {}
    for name in bits:
        tied.setdefault(id(model.get_parameter(name)), []).append(name)
    for names in tied.values():
        weight = quantise(model.get_parameter(names[0]), bits[names[0]], kernels)
        for name in names:
            install(model, name, weight)
