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
_KERNEL_PACKAGES = "fovea_vlm.kernels.triton.", "fovea_vlm.kernels.gluon."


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
    grid: tuple[int, ...] = ()
    arguments: tuple[Any, ...] = ()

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

    @property
    def vgprs(self) -> int:
        return int(re.findall(r"\.vgpr_count: *(\d+)", self.assembly)[0])

    @cached_property
    def loop(self) -> list[str]:
        """The machine instructions of the main loop, rare branches and waits included."""
        return _sass_loop(self.sass) if self.arch.startswith("sm_") else _amdgcn_loop(self.assembly)

    def in_loop(self, prefix: str) -> int:
        return sum(line.startswith(prefix) for line in self.loop)

    @property
    def warp_splits(self) -> set[tuple[int, int]]:
        """For each layout of a matrix product, how many warps lie along its rows and along its columns."""
        splits = set()
        for layout in re.findall(r"#ttg\.(?:nvidia_mma|amd_wmma|amd_mfma)<.*", self.kernel.asm["ttgir"]):
            if counts := re.search(r"warpsPerCTA = \[(\d+), (\d+)]", layout):
                splits.add((int(counts[1]), int(counts[2])))
            else:  # a basis for each doubling
                bases = re.findall(r"\[(\d+), (\d+)]", re.findall(r"warp = \[.*?]]", layout)[0])
                splits.add((2 ** sum(row != "0" for row, _ in bases), 2 ** sum(column != "0" for _, column in bases)))
        return splits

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


def _amdgcn_loop(assembly: str) -> list[str]:
    """LLVM says in a comment which blocks lie in a loop."""
    blocks = re.split(r"^(?:\.LBB\w+|; %bb\.\d+):", assembly, flags=re.M)
    inside = "".join(block for block in blocks if re.search(r"; .*Loop(: Header=| Header:)", block))
    return re.findall(r"^\t([a-z][^;\n]*)", inside, re.M)


def _sass_loop(sass: str) -> list[str]:
    """Of the stretches that a branch jumps back over, the shortest with the most matrix instructions."""
    lines: list[str] = []
    labels, loops = {}, []
    for label, line in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;", sass, re.M):
        if label:
            labels[label] = len(lines)
            continue
        lines.append(line)
        if (jump := re.match(r"BRA.*`\((.*)\)", line)) and jump[1] in labels:
            loops.append(lines[labels[jump[1]] :])
    return max(loops, key=lambda loop: (sum("MMA" in line for line in loop), -len(loop)))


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
        binaries.append(Binary(arch, run(function, *args, **{**options, "warmup": True}), options["grid"], args))

    with ExitStack() as patches:
        patches.enter_context(patch.object(triton.runtime.driver, "_active", stub))
        patches.enter_context(patch.object(triton.JITFunction, "run", compile_only))
        for name, module in list(sys.modules.items()):
            if name.startswith(_KERNEL_PACKAGES) and hasattr(module, "describe"):
                patches.enter_context(patch.object(module, "describe", lambda _: gpu))
        launcher(*arguments)
    return binaries
