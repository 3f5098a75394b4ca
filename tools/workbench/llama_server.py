"""llama.cpp's programs for a GPU machine without a network, as tools/build_llama_server.py packs them."""

import io
import os
import shutil
import sysconfig
import tarfile
from pathlib import Path

from .pack import WORK

CARRIED = WORK / "llama-server"
PIECE_BYTES = 15 * 2**20
TORCH_CUDA = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")  # the libraries that come with torch


def write_pieces(archive: bytes, name: str, folder: Path) -> None:
    for old in folder.glob(f"{name}.tar.xz.*"):
        old.unlink()
    for number, start in enumerate(range(0, len(archive), PIECE_BYTES)):
        (folder / f"{name}.tar.xz.{number}").write_bytes(archive[start : start + PIECE_BYTES])


def read_pieces(name: str) -> bytes:
    return b"".join(piece.read_bytes() for piece in sorted(CARRIED.glob(f"{name}.tar.xz.*")))


def llama_program(name: str) -> Path:
    """The one on the PATH, or else the carried build's."""
    from filelock import FileLock

    if found := shutil.which(name):
        return Path(found)
    if archive := read_pieces("programs"):
        folder = WORK / "llama-programs"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
                    opened.extractall(f"{folder}.partial", filter="data")
                Path(f"{folder}.partial").rename(folder)
        return folder / "bin" / name
    raise FileNotFoundError(f"{name} is not on the PATH. Install llama.cpp, or see tools/build_llama_server.py.")


def with_cuda_libraries() -> dict[str, str]:
    """This process's environment, in which those programs find cuBLAS without a CUDA toolkit."""
    entries = [str(TORCH_CUDA / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, entries))}
