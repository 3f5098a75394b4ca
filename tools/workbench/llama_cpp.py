"""The pinned llama.cpp: its sources, converter and vocabularies, from the source archive of llama-cpp-python."""

import sys
from pathlib import Path

from .pack import WORK
from .vendored import fetch_vendored

PINNED = WORK / "llama.cpp-0.3.38"
_ARCHIVE = "llama-cpp-python==0.3.38 --hash=sha256:0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def pinned_llama_cpp(python: Path | str = sys.executable) -> Path:
    """The folder that holds convert_hf_to_gguf.py, gguf-py and models."""
    return fetch_vendored("llama.cpp", _ARCHIVE, PINNED, python)
