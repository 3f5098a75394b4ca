"""Python environments under the ignored folder, made on first use. Needs only the standard library."""

import json
import os
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from .pack import ROOT, WORK

REQUIREMENTS = ROOT / "tools" / "requirements"

# The oldest versions that Fovea declares, and the HTTP client that the older hub needs.
OLDEST = ["transformers==5.17.0", "huggingface-hub==1.31.0", "tokenizers==0.23.2", "httpx", "httpcore"]
if sys.platform == "linux":
    OLDEST.append("triton==3.6.0")


def pip(python: Path | str, *arguments: Path | str) -> str:
    # -I keeps the current folder off sys.path, where the pack's kernels/ would hide PyPI's.
    command = [python, "-I", "-m", "pip", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise RuntimeError(f"pip {' '.join(map(str, arguments))} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    return done.stdout


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python_with(requirements: str) -> Path:
    """The Python of the shared environment, once it holds everything in tools/requirements/NAME.txt."""
    home = WORK / "venv"
    wanted = b"".join(file.read_bytes() for file in (ROOT / "requirements.txt", *sorted(REQUIREMENTS.glob("*.txt"))))
    installed = home / f"{requirements}.installed"
    if not (installed.exists() and installed.read_bytes() == wanted):
        print(f"Installing packages into {home} (several GB the first time)", flush=True)
        if not python_in(home).exists():
            venv.create(home, with_pip=True, symlinks=os.name != "nt")
        pip(python_in(home), "install", "--no-compile", "-r", REQUIREMENTS / f"{requirements}.txt")
        # pip compiles on one core. It too passes over files that are meant for another Python.
        subprocess.call([python_in(home), "-I", "-W", "ignore", "-m", "compileall", "-qq", "-j0", home])
        installed.write_bytes(wanted)
    return python_in(home)


def overlay(python: Path | str, name: str, packages: list[str]) -> Path:
    """A folder for PYTHONPATH with other versions of a few packages, each given as `name` or `name==version`."""
    folder = WORK / name
    present = {(_canonical(found.name), found.version) for found in metadata.distributions(path=[str(folder)])}
    satisfied = {spelling for package, version in present for spelling in (package, f"{package}=={version}")}
    if missing := [package for package in packages if package not in satisfied]:
        print(f"Installing {', '.join(missing)} into {folder}", flush=True)
        pip(python, "install", "--no-deps", "--upgrade", "--target", folder, *missing)
    return folder


def lacking(python: Path, requirements: list[str]) -> list[str]:
    """What pip would install to meet the requirements, as `overlay` takes it."""
    report = json.loads(pip(python, "install", "--dry-run", "--quiet", "--report", "-", *requirements))
    return [f"{_canonical(each['metadata']['name'])}=={each['metadata']['version']}" for each in report["install"]]


def _canonical(package: str) -> str:
    return package.lower().replace("_", "-")


def with_path(*folders: Path) -> dict[str, str]:
    """This process's environment, with folders at the front of PYTHONPATH."""
    entries = [*map(str, folders), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, entries))}
