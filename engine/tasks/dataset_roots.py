"""Finds the dataset folder that a user typed. Anyone who can queue a workflow can type one, so it stays in `roots`."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from ...errors import FoveaError
from ...printable import printable
from .dataset_files import version_of

_PASTED_AROUND = " \t\r\n\xa0\ufeff\u202a\u202c"  # Windows' Properties dialog adds the last two, which are invisible


def find_folder(typed: str, roots: Sequence[Path], config: Path) -> Path:
    """`config` is the extra_model_paths.yaml in which more roots can be named."""
    name = re.sub(r"^(['\"])(.*)\1$", r"\2", typed.strip(_PASTED_AROUND)).replace("\\", "/")
    real_roots, places = list(map(_real, roots)), ", ".join(map(str, roots))
    if not name:
        raise FoveaError(f"Type the folder of your images. It can be in: {places}.")
    if printable(name, "") != name or re.search("[\ud800-\udfff]", name):
        raise FoveaError(f"The folder {name!r} has an invisible character in its name. Type it again.")
    # "photos" and "input/photos" both name input's photos. The disk is not touched outside the roots.
    guesses = [Path(os.path.abspath(base / name)) for root in roots for base in (root, root.parent)]
    inside = {_real(guess) for guess in guesses if _under(guess, [*roots, *real_roots])}
    allowed = {folder for folder in inside if _under(folder, real_roots)}
    found = sorted(folder for folder in allowed if os.path.isdir(folder))
    if len(found) == 1:
        return found[0]
    if found:
        raise FoveaError(f"{name} could mean {' or '.join(map(str, found))}. Type the whole path.")
    on_a_drive = PureWindowsPath(name).is_absolute()
    if allowed and allowed == inside and not (on_a_drive and os.name != "nt"):
        raise FoveaError(f"There is no folder {name} in: {places}.")
    outside = name if on_a_drive else min(inside - allowed, default=guesses[0]).as_posix()
    raise FoveaError(
        f"{name} is outside the folders that Fovea may use: {places}. To allow it, add the line below to {config} "
        f"(create that file if there is none), and restart ComfyUI.\n{_allowing(outside)}"
    )


def _allowing(folder: str) -> str:
    """One line, so that no indentation can be lost, under a name of its own, so that it replaces no earlier one."""
    name = version_of(os.fsencode(folder))[:6]
    return f"fovea_{name}: {{datasets: {json.dumps(folder, ensure_ascii=False)}}}"


def _real(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    # realpath gives up at a link loop, and leaves the links after it as they are.
    if any(map(os.path.islink, (real, *real.parents))):
        raise FoveaError(f"{path} leads to a link that points back at itself. Remove that link.")
    return real


def _under(folder: Path, roots: Sequence[Path]) -> bool:
    return any(folder.is_relative_to(root) for root in roots)
