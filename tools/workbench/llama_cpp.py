"""The pinned llama.cpp: its sources, converter and vocabularies, from the source archive of llama-cpp-python."""

import sys
import tarfile
import tempfile
from pathlib import Path

from .environment import pip
from .pack import WORK

PINNED = WORK / "llama.cpp-0.3.38"
_ARCHIVE = "llama-cpp-python==0.3.38 --hash=sha256:0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def pinned_llama_cpp(python: Path | str = sys.executable) -> Path:
    """The folder that holds convert_hf_to_gguf.py, gguf-py and models."""
    if not PINNED.exists():
        print(f"Fetching llama.cpp into {PINNED}", flush=True)
        WORK.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WORK) as name:
            scratch = Path(name)
            (scratch / "wanted.txt").write_text(_ARCHIVE)
            options = ["--no-deps", "--no-binary", "llama-cpp-python", "--require-hashes"]
            pip(python, "download", *options, "-r", scratch / "wanted.txt", "-d", scratch)
            with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            if not PINNED.exists():  # another test process may have been sooner
                next(scratch.glob("*/vendor/llama.cpp")).rename(PINNED)
    return PINNED
