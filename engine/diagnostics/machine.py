"""The facts about a machine that a bug report needs."""

import platform
from importlib.metadata import distributions
from typing import Any

import torch

from ...kernels.profiles.gpu import describe, triton_problem
from ...patches.attention.priority import availability
from ...version import VERSION

_PACKAGES = ("transformers", "triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm", "sageattention")


def machine_facts(device: torch.device) -> dict[str, Any]:
    gpu = describe(device)
    versions = {"fovea": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: found.version for name in _PACKAGES for found in [*distributions(name=name)][:1]}
    return {
        "device": str(device),
        "card": {"name": gpu.name, "vendor": gpu.vendor, "arch": gpu.arch, "bf16": gpu.bf16, "fp8": gpu.fp8},
        "system": platform.platform(),
        "versions": versions,
        "triton": triton_problem(device) or "works",
        "available": {choice: reason or "yes" for choice, reason in availability(device).items()},
    }
