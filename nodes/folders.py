"""Finds the dataset folder that a user typed."""

import os
import re
from pathlib import Path

from ..errors import FoveaError
from .comfy_internals import dataset_roots

_PASTED_AROUND = " \t\r\n\xa0\ufeff\u202a\u202c"  # Windows' Properties dialog adds the last two, which are invisible


def dataset_folder(typed: str) -> Path:
    """The folder that a user means. Anyone who can queue a workflow can type this, so it stays under known roots."""
    name = re.sub(r"^(['\"])(.*)\1$", r"\2", typed.strip(_PASTED_AROUND)).replace("\\", "/")
    roots = dataset_roots()
    real_roots = [root.resolve() for root in roots]
    places = ", ".join(map(str, roots))
    if not name:
        raise FoveaError(f"Type the folder to caption. It can be in: {places}.")
    # "photos" and "input/photos" both name input's photos. The disk is not touched outside the roots.
    guesses = {Path(os.path.abspath(base / name)) for root in roots for base in (root, root.parent)}
    inside = {guess.resolve() for guess in guesses if _under(guess, roots + real_roots)}
    allowed = [folder for folder in inside if _under(folder, real_roots)]
    found = sorted(folder for folder in allowed if os.path.isdir(folder))
    if len(found) == 1:
        return found[0]
    if found:
        raise FoveaError(f"{name} could mean {' or '.join(map(str, found))}. Type the whole path.")
    if allowed and len(allowed) == len(inside):
        raise FoveaError(f"There is no folder {name} in: {places}.")
    raise FoveaError(
        f"{name} is outside the folders that this node may write to: {places}. To allow another, add these lines to "
        "ComfyUI's extra_model_paths.yaml and restart it:\nmy_datasets:\n    datasets: <the folder's whole path>"
    )


def _under(folder: Path, roots: list[Path]) -> bool:
    return any(folder.is_relative_to(root) for root in roots)
