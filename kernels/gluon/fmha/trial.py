"""Tries the kernel in a child process, on an architecture where nobody has run it.

A wait at a wrong barrier never ends, so a self-check would hang with it. The verdict is kept on disk.
"""

import json
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import torch
import triton

from ...profiles.gpu import describe

PROGRAM = Path(__file__).with_name("trial_program.py")
_SECONDS = 240  # to import torch and compile. The program sets a short limit of its own on each launch
_PASSED = "passed"


def trial_problem(device: torch.device, dtype: torch.dtype, dim: int, again: bool = False) -> str | None:
    """What went wrong, or None. A trial that did not pass is repeated only if asked `again`."""
    record = _record(device, dtype, dim)
    if not record.exists() or (again and record.read_text(encoding="utf-8") != _PASSED):
        record.parent.mkdir(parents=True, exist_ok=True)
        # A hang may take this process, or the machine, with it.
        record.write_text("it was started and never ended", encoding="utf-8")
        record.write_text(_verdict(device, dtype, dim), encoding="utf-8")
    verdict = record.read_text(encoding="utf-8")
    return None if verdict == _PASSED else verdict


def _record(device: torch.device, dtype: torch.dtype, dim: int) -> Path:
    key = sha256(repr((describe(device), torch.__version__, triton.__version__, dtype, dim)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    return Path(triton.knobs.cache.dir, "fovea-trials", f"{key.hexdigest()[:32]}.txt")


def _verdict(device: torch.device, dtype: torch.dtype, dim: int) -> str:
    order = json.dumps({"path": sys.path, "device": str(device), "dtype": str(dtype).partition(".")[2], "dim": dim})
    try:
        done = subprocess.run(
            [sys.executable, "-I", PROGRAM, order], capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not end within {_SECONDS} seconds"
    if done.returncode == 0:
        return _PASSED
    if "Timeout (" in done.stderr:
        return "the kernel hung"
    return done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
