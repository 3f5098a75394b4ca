"""Run the project's checks, after installing what they need into .fovea/."""

import argparse
import hashlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

from workbench.chromium import ensure_browser
from workbench.comfyui import pinned_comfyui
from workbench.environment import OLDEST, overlay, python_with, with_path
from workbench.pack import ROOT, WORK, copy_pack

# What leans on the libraries' internals. With --full, everything but the server runs on the oldest versions.
MODEL_TESTS = [
    "tests/engine/families",
    "tests/engine/chat",
    "tests/engine/loading/test_added_tokens.py",
    "tests/engine/loading/test_loading.py",
    "tests/engine/loading/test_prequantised.py",
    "tests/patches",
    "tests/engine/hub/test_hub_internals.py",
]


def lint(python: Path, full: bool) -> bool:
    commands = (["check"], ["format", "--check"])
    return not any([subprocess.call([python.with_name("ruff"), *command], cwd=ROOT) for command in commands])


def types(python: Path, full: bool) -> bool:
    # mypy names a package after its folder, so it reads a copy in a folder of the right name.
    # Each checkout has its own, since worktrees may share .fovea/.
    stage = WORK / "typecheck" / f"{ROOT.name}-{hashlib.sha256(bytes(ROOT)).hexdigest()[:8]}"
    copy_pack(stage / "fovea_vlm")
    for folder in ("tools", "benchmarks"):
        shutil.rmtree(stage / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, stage / folder)
    arguments = ["--config-file", str(ROOT / "pyproject.toml"), "fovea_vlm", "tools", "benchmarks"]
    return subprocess.call([python.with_name("mypy"), *arguments], cwd=stage) == 0


def tests(python: Path, full: bool) -> bool:
    pinned_comfyui(python)
    overlay(python, "oldest", OLDEST)  # the kernels' tests on the oldest Triton are skipped without it
    return _pytest(python, ["--full"] if full else [])


def oldest(python: Path, full: bool) -> bool:
    chosen = ["--full", "-m", "not server"] if full else ["-m", "not hub", *MODEL_TESTS]
    return _pytest(python, chosen, overlay(python, "oldest", OLDEST))


def _pytest(python: Path, arguments: list[str], *overlays: Path) -> bool:
    environment = {**with_path(*overlays), "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    arguments = ["-q", "-n", "2", "--durations=10", *arguments]
    return subprocess.call([python.with_name("pytest"), *arguments], cwd=ROOT, env=environment) == 0


STEPS = {step.__name__: step for step in (lint, types, tests, oldest)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="whole matrices, soak and install tests, more versions")
    parser.add_argument("--only", nargs="+", choices=list(STEPS), default=list(STEPS), help="the steps to run")
    options = parser.parse_args()
    python = python_with("checks")
    if "tests" in options.only:
        ensure_browser(python)
    verdicts = {}
    for name in options.only:
        print(f"\n== {name}", flush=True)
        started = time.monotonic()
        verdicts[name] = (STEPS[name](python, options.full), time.monotonic() - started)
    print()
    for name, (passed, seconds) in verdicts.items():
        print(f"{name:8}{'ok' if passed else 'FAILED':8}{seconds:5.0f} s")
    return 0 if all(passed for passed, _ in verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
