"""Tells ComfyUI's cache when a loaded model's files have been replaced."""

from collections import Counter
from collections.abc import Hashable
from pathlib import Path

from ..engine.hub.model_folders import stamp

_loaded: dict[Hashable, tuple[list[Path], Hashable]] = {}
_replacements: Counter[Hashable] = Counter()


def remember(choice: Hashable, paths: list[Path]) -> None:
    """`choice` is what the loader's inputs say, and `paths` what they came to mean."""
    _loaded[choice] = paths, _stamps(paths)


def revision(choice: Hashable) -> int:
    """Stays as it is through a model's download, and while its files are away: a loaded model needs none."""
    if choice in _loaded:
        paths, before = _loaded[choice]
        if all(now := _stamps(paths)) and now != before:
            _loaded[choice] = paths, now
            _replacements[choice] += 1
    return _replacements[choice]


def _stamps(paths: list[Path]) -> tuple[Hashable, ...]:
    # An mmproj may be put beside a GGUF that is already loaded.
    beside = [file for path in paths if path.suffix == ".gguf" for file in sorted(path.parent.glob("*mmproj*.gguf"))]
    return tuple(map(stamp, (*paths, *beside)))
