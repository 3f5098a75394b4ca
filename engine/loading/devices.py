"""The devices that a model can run on, and how much each can hold."""

import re

import psutil
import torch

from ...errors import FoveaError

_HOST_SHARE = 0.8  # the rest is for the system and the program that hosts us


def resolve_device(name: str) -> torch.device:
    """`auto`, `cpu` or `gpu:N`."""
    name = str(name)  # a program may pass a torch.device or a number
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    gpus = gpus or [torch.device("xpu", index) for index in range(torch.xpu.device_count())]
    if not gpus and torch.backends.mps.is_available():
        gpus = [torch.device("mps", 0)]
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if name == "auto":
        return gpus[torch.cuda.current_device() if gpus[0].type == "cuda" else 0]
    match = re.fullmatch(r"gpu:([0-9]{1,3})", name)
    if match and int(match[1]) < len(gpus):
        return gpus[int(match[1])]
    choices = ", ".join(["auto", "cpu", *(f"gpu:{index}" for index in range(len(gpus)))])
    raise FoveaError(f"This machine has no device {name!r}. Set device to one of: {choices}.")


def capacity_of(device: torch.device) -> int:
    """The bytes that a model could have there, once this process has let go of what it holds."""
    if device.type in ("cuda", "xpu"):
        gpu = torch.get_device_module(device)
        return int(gpu.mem_get_info(device)[0] + gpu.memory_reserved(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return int(psutil.virtual_memory().total * _HOST_SHARE)
