"""Build llama-server for the `rivals` benchmark on an H100 machine that has nvcc, cmake and ninja but no network.

`sources`, where there is a network, writes .fovea/llama-server/. Copy that folder to the machine, and run `build`.
It leaves programs.tar.xz.* in --out, or objects.tar.xz.* if it did not finish. Add those files to the folder:
the benchmark runs the programs, and another `build` goes on from the objects.
"""

import argparse
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

from workbench.environment import pip
from workbench.llama_cpp import pinned_llama_cpp
from workbench.llama_server import CARRIED, TORCH_CUDA, read_pieces, with_cuda_libraries, write_pieces
from workbench.llama_sources import copy_needed

HOME = Path(tempfile.gettempdir(), "fovea-llama-build")  # objects hold their paths, so it is the same each time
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


def pack(folder: Path, *members: str, level: int) -> bytes:
    # The POSIX format keeps whole time stamps, by which ninja knows what is done.
    command = ["tar", "--format=posix", "-I", f"xz -T0 -{level}", "-cf", "-", *members]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout


def sources() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copy_needed(pinned_llama_cpp(), scratch / "sources")
        pip(sys.executable, "install", "--no-deps", "--target", scratch / "wheels", NVML)
        (scratch / "headers").mkdir()  # a small CUDA toolkit lacks these
        for header in (*scratch.glob("wheels/**/nvml.h"), *TORCH_CUDA.glob("include/cublas*.h")):
            shutil.copy2(header, scratch / "headers")
        CARRIED.mkdir(exist_ok=True)
        write_pieces(pack(scratch, "sources", "headers", level=6), "sources", CARRIED)


def driver_library() -> str:
    ctypes.CDLL("libcuda.so.1")
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcuda.so" in line)


def configure() -> None:
    HOME.mkdir(exist_ok=True)
    for name, folder in (("sources", "sources"), ("objects", "build")):
        if not (HOME / folder).exists() and (archive := read_pieces(name)):
            subprocess.run(["tar", "-xJf", "-"], input=archive, cwd=HOME, check=True)
    options = OPTIONS | {
        "CMAKE_CUDA_COMPILER": shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc",
        "CMAKE_CUDA_FLAGS": f"-I{HOME / 'headers'}",
        "CUDA_cuda_driver_LIBRARY": driver_library(),
        **{f"CUDA_{name}_LIBRARY": str(TORCH_CUDA / "lib" / f"lib{name}.so.13") for name in ("cublas", "cublasLt")},
    }
    settings = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-G", "Ninja", "-S", "sources", "-B", "build", *settings], cwd=HOME, check=True)


def build(out: Path, jobs: int, seconds: float) -> bool:
    deadline = monotonic() + seconds
    configure()
    command = ["ninja", "-k", "0", "-j", str(jobs), "llama-server", "llama-quantize"]
    environment = with_cuda_libraries() | {"NINJA_STATUS": "[%f/%t, %e s] "}
    with subprocess.Popen(command, cwd=HOME / "build", env=environment) as ninja:
        try:
            ninja.wait(deadline - monotonic())
        except subprocess.TimeoutExpired:
            ninja.send_signal(signal.SIGTERM)  # it stops its compilers, and deletes what they half wrote
    out.mkdir(parents=True, exist_ok=True)
    if ninja.returncode:
        write_pieces(pack(HOME, "--exclude=*.a", "--exclude=build/bin/*", "build", level=6), "objects", out)
        print(f"Not finished. The objects are in {out}.")
        return False
    subprocess.run(["strip", *(file for file in (HOME / "build" / "bin").iterdir() if not file.is_symlink())])
    archive = pack(HOME / "build", "bin", level=6)
    for folder in (out, CARRIED):
        write_pieces(archive, "programs", folder)
    print(f"Finished. The programs are in {out}: {len(archive) / 2**20:.1f} MiB.", flush=True)
    return not subprocess.run([HOME / "build" / "bin" / "llama-server", "--list-devices"], env=environment).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("sources", "build"))
    parser.add_argument("--out", type=Path, default=CARRIED, metavar="FOLDER")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=7200, help="stop compiling after this long")
    arguments = parser.parse_args()
    if arguments.step == "sources":
        sources()
    else:
        sys.exit(not build(arguments.out, arguments.jobs, arguments.seconds))


if __name__ == "__main__":
    main()
