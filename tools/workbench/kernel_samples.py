"""Finds every module of kernels/samples/, so that a new kernel is tested without being listed."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch

from fovea_vlm.kernels import samples
from fovea_vlm.kernels.dispatch import Operation, mismatch

MODULES = [module.name for module in iter_modules(samples.__path__)]


def samples_of(module: str, device: str, dtype: torch.dtype) -> list[tuple[Operation, tuple[Any, ...]]]:
    found = list(import_module(f"{samples.__name__}.{module}").samples(torch.device(device), dtype))
    assert found, f"{module} has no samples"
    return found


def mismatches(module: str, device: str, dtype: torch.dtype) -> list[str]:
    return [
        f"sample {index} ({reference.__name__}): {problem}"
        for index, (reference, arguments) in enumerate(samples_of(module, device, dtype))
        if (problem := mismatch(reference, *arguments))
    ]
