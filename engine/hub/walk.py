"""Walks folders in a steady order, leaving out hidden clutter."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def walk(
    root: Path, enter: Callable[[Path], bool], on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its file names. `enter` decides on every subfolder, linked ones too."""
    for folder, children, files in os.walk(root, onerror=on_error, followlinks=True):
        children[:] = [name for name in sorted(children) if name[0] != "." and enter(Path(folder, name))]
        yield Path(folder), sorted(name for name in files if name[0] != ".")
