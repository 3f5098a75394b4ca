"""The one place that tells GPUs apart, and finds out whether Triton launches on them."""

import re
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import torch

_OLDEST_TRITON = 3, 6
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|_ALLOC(ATION)?_FAILED|can.t allocate memory|not enough memory", re.I)


@dataclass(frozen=True)
class Gpu:
    vendor: Literal["nvidia", "amd", "intel", "apple", "cpu"]
    arch: str  # "sm_90", "gfx1201"; empty for the others
    name: str = ""
    processors: int = 1

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability as one number, and 0 for everything else."""
        return int(self.arch.removeprefix("sm_")) if self.vendor == "nvidia" else 0

    @property
    def bf16(self) -> bool:
        if self.vendor == "amd":
            return self.arch.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))
        return self.vendor != "nvidia" or self.sm >= 80

    @property
    def typical_bandwidth(self) -> float:
        """Bytes a second, within a factor of two, and the same in every run."""
        if self.vendor not in ("nvidia", "amd"):
            return 50e9 if self.vendor == "cpu" else 200e9
        return self.processors * (20e9 if self.vendor == "amd" or self.sm in (80, 90, 100, 103) else 10e9)

    @property
    def fp8(self) -> bool:
        return self.sm >= 89 or self.arch.startswith(("gfx94", "gfx95", "gfx12"))


@cache
def describe(device: torch.device) -> Gpu:
    if device.type == "mps":
        return Gpu("apple", "", "Apple GPU")
    if device.type == "xpu":
        return Gpu("intel", "", torch.xpu.get_device_name(device))
    if device.type != "cuda":
        return Gpu("cpu", "", device.type.upper())
    properties = torch.cuda.get_device_properties(device)
    # AMD first: gfx1201 reports capability 12.0, as an RTX 50 does.
    if torch.version.hip:
        return Gpu("amd", properties.gcnArchName.split(":")[0], properties.name, properties.multi_processor_count)
    return Gpu("nvidia", f"sm_{properties.major}{properties.minor}", properties.name, properties.multi_processor_count)


@cache
def triton_problem(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on this device, or None after one really has."""
    if device.type != "cuda":
        return f"Triton needs an NVIDIA or AMD GPU, and this runs on {describe(device).name}"
    package = "triton-windows" if sys.platform == "win32" else "triton"
    try:
        import triton

        if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
            return (
                f"Triton {triton.__version__} is too old for Fovea's kernels (update torch to 2.10 or newer, and then: "
                f'"{sys.executable}" -m pip install --upgrade "{package}>=3.6")'
            )
        if sys.platform == "win32" and (lacking := _lacking_folders()):
            return (
                f"Triton needs Python's {' and '.join(lacking)}, which a portable ComfyUI lacks (copy the folders "
                f"include and libs from an installed Python {sysconfig.get_python_version()} into {sys.base_prefix})"
            )
        from ..triton.probe import launch_probe

        launch_probe(device)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "triton":
            return f'Triton is not installed (install it with: "{sys.executable}" -m pip install {package})'
        return f"Triton does not work here ({type(error).__name__}: {error})"
    return None


def _lacking_folders() -> list[str]:
    """Triton compiles a launcher against them. One from its cache can pass the probe while new ones fail."""
    needed = {"include": "Python.h", "libs": "python3*.lib"}
    return [folder for folder, file in needed.items() if not any(Path(sys.base_prefix, folder).glob(file))]


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's CUDA allocator has a class for it. Drivers, cuBLAS, MPS and the CPU each have their own words."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
