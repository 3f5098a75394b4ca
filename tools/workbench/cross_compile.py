"""Compiles kernels for GPUs that are not here, through their real launchers, and reads the machine code."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from fovea_vlm.kernels.profiles.gpu import Gpu

from .worker import Test, in_worker

# Bytes of shared memory (LDS) that one program may use.
SHARED_LIMITS = {
    **dict.fromkeys(["gfx90a", "gfx942", "gfx1100", "gfx1200", "gfx1201", "sm_75"], 65_536),
    **dict.fromkeys(["sm_86", "sm_89", "sm_120", "sm_121"], 101_376),
    "sm_80": 166_912,
    **dict.fromkeys(["sm_90", "sm_100", "sm_103"], 232_448),
}
_TENSOR_MEMORY_COLUMNS = 512


def cross_compiled(test: Test) -> Test:
    """Decorates a test whose body calls `compile_for`."""
    return in_worker(_import_triton, test)


def _import_triton() -> None:
    import triton  # noqa: F401


def gpu_named(arch: str) -> Gpu:
    return Gpu("amd" if arch.startswith("gfx") else "nvidia", arch, processors=128)


@dataclass
class Binary:
    arch: str
    kernel: Any  # Triton's CompiledKernel

    @property
    def assembly(self) -> str:
        """AMDGCN or PTX."""
        return str(self.kernel.asm["ptx" if self.arch.startswith("sm_") else "amdgcn"])

    @cached_property
    def sass(self) -> str:
        return self._read_cubin("nvdisasm", "-c")

    @property
    def spilled_bytes(self) -> int:
        """Of each thread's registers."""
        if self.arch.startswith("sm_"):
            return int(re.findall(r"STACK:(\d+)", self._read_cubin("cuobjdump", "-res-usage"))[0])
        return int(re.findall(r"\.private_segment_fixed_size: *(\d+)", self.assembly)[0])

    def check_limits(self) -> None:
        """Triton compiles kernels that cannot be loaded."""
        facts, where = self.kernel.metadata, f"{self.kernel.name} on {self.arch}"
        assert facts.shared <= SHARED_LIMITS[self.arch], f"{where} needs {facts.shared} bytes of shared memory"
        columns = getattr(facts, "tmem_size", 0) or 0
        assert columns <= _TENSOR_MEMORY_COLUMNS, f"{where} needs {columns} columns of tensor memory"

    def _read_cubin(self, tool: str, option: str) -> str:
        import triton

        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(self.kernel.asm["cubin"])
            return subprocess.check_output([getattr(triton.knobs.nvidia, tool).path, option, cubin], text=True)


def compile_for(arch: str, launcher: Callable[..., Any], *arguments: Any) -> list[Binary]:
    """What `launcher(*arguments)` would launch on that GPU, given CPU tensors. Nothing runs."""
    import triton
    from triton.backends.compiler import GPUTarget

    gpu = gpu_named(arch)
    wave = 64 if arch.startswith("gfx9") else 32
    target = GPUTarget("cuda", gpu.sm, wave) if gpu.sm else GPUTarget("hip", arch, wave)
    # The device keys the JIT's cache.
    stub = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: arch, get_current_stream=id)
    binaries: list[Binary] = []
    run = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        binaries.append(Binary(arch, run(function, *args, **{**options, "warmup": True})))

    with ExitStack() as patches:
        patches.enter_context(patch.object(triton.runtime.driver, "_active", stub))
        patches.enter_context(patch.object(triton.JITFunction, "run", compile_only))
        for name, module in list(sys.modules.items()):
            if name.startswith("fovea_vlm.kernels.triton.") and hasattr(module, "describe"):
                patches.enter_context(patch.object(module, "describe", lambda _: gpu))
        launcher(*arguments)
    return binaries
