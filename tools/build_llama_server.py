"""Build llama-server for the `rivals` benchmark on an H100. It needs no GPU, but CUDA 13's nvcc, cmake and ninja.

The programs go to .fovea/llama-server/, where the benchmark finds them. They run on the CUDA libraries of torch.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from workbench.environment import pip
from workbench.llama_cpp import pinned_llama_cpp
from workbench.llama_server import ARCHIVE, TORCH_CUDA, with_cuda_libraries
from workbench.llama_sources import copy_needed
from workbench.pack import WORK

HOME = WORK / "llama-build"  # kept, so that a build that was stopped goes on
NVML = "nvidia-nvml-dev==13.0.87"
OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "CMAKE_CUDA_ARCHITECTURES": "90-real",
    "GGML_CUDA": "ON",
    "GGML_CUDA_FA_QUANTS": "f16-f16",  # the KV cache's default type
    **dict.fromkeys(("GGML_NATIVE", "GGML_CCACHE", "GGML_CUDA_NCCL", "LLAMA_OPENSSL", "LLAMA_ALL_WARNINGS"), "OFF"),
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP", "LLAMA_USE_PREBUILT_UI"), "OFF"),
}


def fetch_sources() -> None:
    copy_needed(pinned_llama_cpp(), HOME / "sources")
    pip(sys.executable, "install", "--no-deps", "--target", HOME / "wheels", NVML)
    (HOME / "headers").mkdir()  # a small CUDA toolkit lacks these
    for header in (*HOME.glob("wheels/**/nvml.h"), *TORCH_CUDA.glob("include/cublas*.h")):
        shutil.copy2(header, HOME / "headers")


def build(nvcc: Path, jobs: int) -> None:
    options = OPTIONS | {
        "CMAKE_CUDA_COMPILER": str(nvcc),
        "CMAKE_CUDA_FLAGS": f"-I{HOME / 'headers'}",
        "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined",  # the driver is not here
        **{f"CUDA_{name}_LIBRARY": str(TORCH_CUDA / "lib" / f"lib{name}.so.13") for name in ("cublas", "cublasLt")},
    }
    settings = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-G", "Ninja", "-S", "sources", "-B", "build", *settings], cwd=HOME, check=True)
    command = ["ninja", "-j", str(jobs), "llama-server", "llama-quantize"]
    subprocess.run(command, cwd=HOME / "build", env=with_cuda_libraries(), check=True)
    subprocess.run(["strip", *(file for file in (HOME / "build" / "bin").iterdir() if not file.is_symlink())])
    ARCHIVE.parent.mkdir(exist_ok=True)
    subprocess.run(["tar", "-cJf", ARCHIVE, "bin"], cwd=HOME / "build", check=True)
    print(f"{ARCHIVE}: {ARCHIVE.stat().st_size / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    jobs, nvcc = parser.parse_args().jobs, shutil.which("nvcc")
    if not nvcc:
        parser.error("nvcc is not on the PATH. conda-forge has it: cuda-nvcc, cuda-cudart-dev and cuda-driver-dev")
    if not (HOME / "headers").exists():
        fetch_sources()
    build(Path(nvcc), jobs)


if __name__ == "__main__":
    main()
