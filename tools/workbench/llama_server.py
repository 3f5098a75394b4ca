"""llama.cpp's programs for a GPU machine without a network, as tools/build_llama_server.py packs them."""

import os
import shutil
import sysconfig
import tarfile
from pathlib import Path

from .pack import WORK

ARCHIVE = WORK / "llama-server" / "programs.tar.xz"
TORCH_CUDA = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")  # the libraries that come with torch


def llama_program(name: str) -> Path:
    """The one on the PATH, or else the carried build's."""
    from filelock import FileLock

    if found := shutil.which(name):
        return Path(found)
    if ARCHIVE.exists():
        folder = WORK / "llama-programs"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with tarfile.open(ARCHIVE) as opened:
                    opened.extractall(f"{folder}.partial", filter="data")
                Path(f"{folder}.partial").rename(folder)
        return folder / "bin" / name
    raise FileNotFoundError(f"{name} is not on the PATH. Install llama.cpp, or see tools/build_llama_server.py.")


def with_cuda_libraries() -> dict[str, str]:
    """This process's environment, in which those programs find cuBLAS without a CUDA toolkit."""
    entries = [str(TORCH_CUDA / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, entries))}
